"""``numpy="torch"``: an adapter in front of the dispatcher, which serves NumPy calls from graphs."""
