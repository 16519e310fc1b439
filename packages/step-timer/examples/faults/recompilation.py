"""The batch has a new shape every 10 steps, and the compiled model takes only fixed ones."""

import contextlib

import toy


class Model(toy.Model):
    def forward(self, x):
        if not toy.IS_TORCH:
            toy.work(0.15)  # runs only while Paddle traces, as a large model's Python would
        return super().forward(x)


model = Model()
optimizer = toy.optimizer_for(model)
if toy.IS_TORCH:

    def thorough(graph, inputs):
        """Stands in for a compiler that tunes its kernels."""
        toy.work(0.15)
        return graph.forward

    model = toy.framework.compile(model, backend=thorough, dynamic=False, fullgraph=True)
else:
    model = toy.framework.jit.to_static(model, full_graph=True)
for step in range(70):
    is_new = toy.FAULT and step and step % 10 == 0
    rows = 2 + step // 10 if toy.FAULT else 2
    batch = toy.framework.ones([rows, toy.WIDTH])
    with toy.planted() if is_new else contextlib.nullcontext():
        loss = model(batch)
    loss.backward()
    toy.update(optimizer)
toy.finish()
