from floorline import ops
from support.examples.example import Example
from support.kernels import inputs_of

NORM, FUSED_NORM = "rmsnorm_h4096", "fused_add_rmsnorm_h4096"


def _norm(definition, width, **more):
    def build(length, seed, device):
        inputs = inputs_of(definition, seed, device, batch_size=length, hidden_size=width)
        return {"x": inputs.pop("hidden_states"), **inputs, **more}

    return build


EXAMPLES = (
    Example("rmsnorm", ops.rmsnorm, NORM, _norm(NORM, 200)),
    Example("rmsnorm-residual", ops.rmsnorm, FUSED_NORM, _norm(FUSED_NORM, 4096, return_residual=True)),
    Example("rmsnorm-wide", ops.rmsnorm, FUSED_NORM, _norm(FUSED_NORM, 20000)),
)
