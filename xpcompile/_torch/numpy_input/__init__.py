"""``numpy="torch"``: an adapter in front of the dispatcher, to serve NumPy calls from graphs."""
