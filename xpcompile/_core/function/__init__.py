"""What describes a compiled function: its options, its arguments, its context and its stats."""
