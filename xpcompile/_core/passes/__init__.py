"""The passes, which are functions from graph to graph. Start at `pipeline`, which lists them.

They run inside ``torch.compile``, on its fake tensors, and do not change the graph that they get.
`tracing` has the helpers with which they are written.
"""
