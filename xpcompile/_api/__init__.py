"""What users call: the decorator, `wrap`, control flow, `explain`, `wait` and `report`.

Start reading at `decorator`. `function` sends each call to the dispatcher for its array library,
whose frontend `libraries` loads on first use.
"""
