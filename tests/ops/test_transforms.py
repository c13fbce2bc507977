"""The operators under torch.compile, torch.export, torch.func and autocast."""

import io

import pytest
import torch
from torch import func
from torch.autograd import forward_ad

from bench.speed.problems import OPERATORS, Problem
from dcgp_cuda import HiddenLayer, OutputLayer, ops, reference
from tests.helpers import assert_gradient, evaluate

each_operator = pytest.mark.parametrize("operator", OPERATORS)


@each_operator
def test_torch_compile(device, operator):
    torch.compiler.reset()
    name = OPERATORS[operator][0]
    compiler = "inductor" if operator == "conditional" else "aot_eager"  # inductor is slow to start
    function = torch.compile(getattr(ops, name), fullgraph=True, backend=compiler)
    compiled = type("Compiled", (), {name: staticmethod(function)})
    for batch in 3, 5:  # the second makes the batch size symbolic
        problem = Problem(operator, (batch, 2, 9, 8), padding=(1, 0))
        inputs = problem.inputs(torch.float64, device)
        torch.testing.assert_close(
            evaluate(problem, compiled, inputs), evaluate(problem, ops, inputs)
        )


def test_a_compiled_layer_has_the_same_gradients(each_kind):
    torch.compiler.reset()
    layer = LAYERS["output"](torch.randn(5, 2, 3, 3, dtype=torch.float64)).to(each_kind.device)

    def loss(x):
        return sum(moment.sum() for moment in layer(x)) + layer.kl()

    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    x, wanted = torch.randn(3, 2, 6, 6).to(layer.z), list(layer.parameters())
    assert_gradient(*(torch.autograd.grad(f(x), wanted) for f in (compiled, loss)))


class Call(torch.nn.Module):
    def __init__(self, problem):
        super().__init__()
        inputs = problem.inputs(torch.float64)
        self.problem = problem
        self.rest = torch.nn.ParameterDict({k: v for k, v in inputs.items() if k != "x"})

    def forward(self, x):
        return self.problem.call(ops, {"x": x} | dict(self.rest.items()))


LAYERS = {
    "hidden": lambda z: HiddenLayer(z, 2, lengthscale=4.0, pool=3, mean_filter=z[:2].clone()),
    "output": lambda z: OutputLayer(z, 3, (4, 4), lengthscale=4.0, locations=z[:, :, 0, 0]),
}


def exported(module, x, **options):
    return torch.export.export(module, (x,), dynamic_shapes=[{0: torch.export.Dim("n")}], **options)


def assert_same_gradients(program, module, x):
    actual = []
    for each in program.module(), module:
        results, wanted = each(x), [x, *dict(sorted(each.named_parameters())).values()]
        loss = sum(result.square().sum() for result in results)
        actual.append((results, torch.autograd.grad(loss, wanted)))
    assert_gradient(*actual)


@pytest.mark.parametrize("name", [*OPERATORS, *LAYERS])
def test_an_exported_module_has_gradients_at_any_batch_size(each_kind, name):
    torch.manual_seed(0)
    if name in LAYERS:
        module = LAYERS[name](torch.randn(5, 2, 3, 3, dtype=torch.float64))
        for parameter in module.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
    else:
        module = Call(Problem(name, (1, 2, 6, 6), inducing=3))
    x = torch.randn(7, 2, 6, 6, dtype=torch.float64, device=each_kind.device)
    program = exported(module.to(x), x[:3])
    for batch in 1, 7:
        assert_same_gradients(program, module, x[:batch].requires_grad_())


def reloaded(program):
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(file)


WAYS = {
    "static": lambda module, x: torch.export.export(module, (x,)),
    "strict": lambda module, x: exported(module, x, strict=True),
    "without gradients": torch.no_grad()(exported),
    "decomposed": lambda module, x: exported(module, x).run_decompositions(),
    "saved and loaded": lambda module, x: reloaded(exported(module, x)),
}


@pytest.mark.parametrize("way", WAYS)
def test_every_way_to_export_keeps_the_gradients(way):
    module = Call(Problem("conditional-full"))
    x = module.problem.inputs(torch.float64)["x"]
    assert_same_gradients(WAYS[way](module, x.detach()), module, x)


class Scored(torch.nn.Module):
    """A covariance function that is not the default, and a real option."""

    def forward(self, x):
        k = ops.patch_rbf(x, x.new_ones(3, 2, 6, 6), 9.0, 1.0, kernel="matern32").flatten(1)[None]
        y = torch.zeros(x.shape[0], dtype=torch.long)
        return [ops.softmax_log_prob(k.cumsum(2), k, y, k.detach()[None] * 0, smoothing=0.3)]


@pytest.mark.parametrize("way", ["strict", "saved and loaded"])
def test_an_exported_module_keeps_its_options(way):
    x = torch.randn(4, 2, 6, 6, dtype=torch.float64)
    assert_same_gradients(WAYS[way](Scored(), x), Scored(), x.requires_grad_())


@pytest.mark.parametrize("grad_enabled", [False, True])
def test_forward_mode_is_refused_and_not_dropped(grad_enabled):
    module = Call(Problem("sum"))
    x = module.problem.inputs(torch.float64)["x"].detach()
    for function in module, exported(module, x).module():
        with forward_ad.dual_level(), torch.set_grad_enabled(grad_enabled):
            dual = forward_ad.make_dual(x, x)
            with pytest.raises(RuntimeError, match="no forward mode"):
                function(dual)


@each_operator
def test_torch_func(each_kind, operator):
    problem = Problem(operator, (2, 2, 4, 3), (3, 2), (2, 1), inducing=2, outputs=2)
    inputs = {k: v.detach() for k, v in problem.inputs(torch.float64, each_kind.device).items()}
    x = inputs["x"]
    stacked = {name: torch.stack([t, 1.1 * t], -1) for name, t in inputs.items()}

    def transformed(module):
        def call(inputs):
            return problem.call(module, inputs)

        def loss(inputs):
            return sum(result.square().sum() for result in call(inputs))

        leaves = {name: t.clone().requires_grad_() for name, t in stacked.items()}
        with torch.no_grad():
            jacobian = func.jacrev(call)(inputs)
        return {
            "grad": func.grad(loss)(inputs),
            "jacrev": func.jacrev(lambda x: call(inputs | {"x": x})[-1])(x),
            "jacrev under no_grad": jacobian,
            "vmap": func.vmap(call, -1)(stacked),
            "each image's gradient": func.vmap(lambda x: func.grad(loss)(inputs | {"x": x[None]}))(
                x
            ),
            "grad of vmap": func.grad(lambda each: func.vmap(loss, -1)(each).sum())(stacked),
            "backward through vmap": torch.autograd.grad(
                func.vmap(loss, -1)(leaves).sum(), [*leaves.values()]
            ),
        }

    assert_gradient(transformed(ops), transformed(reference))


def test_vmap_over_nothing_is_refused():
    z = torch.ones(2, 1, 3, 3)
    with pytest.raises(ValueError, match="at least one sample"):
        func.vmap(lambda x: ops.patch_rbf(x, z, 1.0, 1.0))(torch.ones(0, 2, 1, 4, 4))


def test_torch_func_through_a_layer_and_its_kl(each_kind):
    layer = LAYERS["output"](torch.randn(5, 2, 3, 3, dtype=torch.float64)).to(each_kind.device)
    layer.raw_q_lower.data.normal_()
    x, parameters = torch.randn(2, 1, 2, 6, 6).to(layer.z), dict(layer.named_parameters())
    moments = layer.forward
    layer.forward = lambda x: sum(moment.sum() for moment in moments(x)) + layer.kl()
    gradient = func.grad(lambda values, x: func.functional_call(layer, values, x))
    each = func.vmap(gradient, (None, 0))(parameters, x)
    expected = torch.autograd.grad(layer(x[1]), list(parameters.values()))
    assert_gradient([actual[1] for actual in each.values()], expected)


@each_operator
def test_a_second_derivative_is_refused(operator):
    problem = Problem(operator)
    inputs = problem.inputs(torch.float32)
    x = inputs["x"]

    def loss(x):  # the second term has a second derivative, which must not come back alone
        return problem.call(ops, inputs | {"x": x})[0].sum() + x.pow(3).sum()

    (slope,) = torch.autograd.grad(loss(x), x, create_graph=True)
    for attempt in (
        lambda: torch.autograd.grad(slope.sum(), x),
        lambda: torch.func.grad(lambda x: torch.func.grad(loss)(x).sum())(x),
        lambda: torch.func.jvp(torch.func.grad(loss), (x,), (x,)),
    ):
        with pytest.raises(RuntimeError, match="no second derivative"):
            attempt()


@each_operator
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_half_precision_is_cast_up_under_autocast(device, operator, half):
    problem = Problem(operator)
    inputs = problem.inputs(torch.float32, device)
    for names in ["x"], inputs:
        given = inputs | {name: inputs[name].to(half) for name in names}
        expected = problem.call(ops, {name: t.float() for name, t in given.items()})
        with torch.autocast(device.type, half):
            actual = problem.call(ops, given)
        actual = [
            (r, torch.autograd.grad(r[-1].sum(), [*given.values()], materialize_grads=True))
            for r in (actual, expected)
        ]
        torch.testing.assert_close(*actual, rtol=0, atol=0)
