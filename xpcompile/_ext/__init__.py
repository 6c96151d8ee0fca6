"""The extensions. The core imports none of them, and each loads when it is first needed."""
