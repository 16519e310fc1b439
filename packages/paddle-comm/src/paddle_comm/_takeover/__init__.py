"""Makes paddle-comm the backend of Paddle's CPU process groups, for programs that are not edited.

`groups` creates the bridge's groups where Paddle would create gloo's. `shims` lets the parts of
Paddle's Python that assume a GPU run on a CPU. Both rely on private names of the one build of
Paddle that the bridge accepts.
"""
