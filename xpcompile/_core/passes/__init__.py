"""Functions from graph to graph. `pipeline` lists them in order, and the executors call that.

They run inside ``torch.compile``, on its fake tensors, and leave the graph that they get as it is.
"""
