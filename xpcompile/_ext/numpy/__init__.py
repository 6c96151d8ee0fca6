"""``numpy="torch"``: lets a dispatcher serve NumPy calls from graphs of tensors."""
