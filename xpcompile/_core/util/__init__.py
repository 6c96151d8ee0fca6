"""Tools for Python's code and containers, and the private names of torch. They hold no policy."""
