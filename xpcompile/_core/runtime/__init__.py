"""What a warm call needs: guards as code, the steps around a kernel, and the way back to Python.

The executors and front ends put these together. Nothing here imports Dynamo or Inductor.
"""
