"""Each private name of a dependency that the runner uses: why it must, and what it relies on."""

import ast
import inspect

import pytest
import torch
import wandb
from torch import nn
from torch.utils import _python_dispatch, _pytree

from support import ROOT

pytestmark = pytest.mark.quick


def foreach():
    """One kernel launch for all tensors, in the EMA and the gradient norm. torch has no public form."""
    first, second = [torch.zeros(2)], [torch.tensor([6.0, 8.0])]
    torch._foreach_lerp_(first, second, 0.5)
    assert torch._foreach_norm(first)[0] == 5
    torch._foreach_copy_(first, second)
    assert first[0].tolist() == [6, 8]
    gaps = torch._foreach_sub(first, [torch.ones(2)])
    torch._foreach_mul_(gaps, torch.tensor(2.0))
    torch._foreach_add_(first, gaps)
    assert first[0].tolist() == [16, 22]


def norm_bases():
    """The only common bases of the BatchNorm and InstanceNorm layers, timm's included."""
    bases = nn.modules.batchnorm
    assert all(issubclass(kind, bases._BatchNorm) for kind in (nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm))
    assert issubclass(nn.InstanceNorm2d, bases._NormBase) and not issubclass(nn.InstanceNorm2d, bases._BatchNorm)


def pytree():
    """Walks a user's nested batch, as torch's own documentation does."""
    assert _pytree.tree_leaves({"a": (1, [2]), "b": 3}) == [1, 2, 3]
    assert _pytree.tree_map(str, {"a": (1, [2])}) == {"a": ("1", ["2"])}


def dispatch():
    """The one way to replace a kernel in the backward pass too. Attention on a CPU has only these names."""
    seen = set()

    class Watch(_python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.add(func)
            return func(*args, **kwargs or {})

    values, aten = torch.ones(1, 1, 4, 8, requires_grad=True), torch.ops.aten
    with Watch():
        nn.functional.scaled_dot_product_attention(values, values, values).sum().backward()
    assert aten._scaled_dot_product_flash_attention_for_cpu.default in seen
    assert aten._scaled_dot_product_flash_attention_for_cpu_backward.default in seen


def cpu_features():
    """Nothing public says whether oneDNN has 16-bit kernels here."""
    mkldnn = torch.ops.mkldnn
    answers = [torch.cpu._is_avx512_bf16_supported, torch.cpu._is_amx_fp16_supported]
    answers += [mkldnn._is_mkldnn_bf16_supported, mkldnn._is_mkldnn_fp16_supported]
    assert all(isinstance(answer(), bool) for answer in answers)


def loader_workers():
    """A loader's iterator has no public way to end its workers now, or to say which of them died."""
    batches = iter(torch.utils.data.DataLoader(range(3), num_workers=1))
    (worker,) = batches._workers
    batches._shutdown_workers()
    assert not worker.is_alive()


def fused_gate():
    """The flag through which GradScaler stops a fused step on the device. bf16 and fp32 have no scaler to do it."""
    weight = nn.Parameter(torch.ones(1))
    weight.grad, optimizer = torch.ones(1), torch.optim.AdamW([weight], fused=True)
    optimizer.found_inf = torch.ones(())
    optimizer.step()
    assert optimizer._step_supports_amp_scaling and weight.item() == 1


def wandb_settings():
    """The only switches that keep the raw command line, which can hold credentials, from W&B."""
    assert {"x_disable_meta", "x_save_requirements"} <= set(wandb.Settings.model_fields)


def wandb_queries():
    """Asks the server what it holds through the client's own connection, with its proxy, certificates and login."""
    assert "self._service_api" in inspect.getsource(wandb.Api.__init__)
    assert "variables" in inspect.signature(wandb.apis.public.service_api.ServiceApi.execute_graphql).parameters
    assert "x_proxies" in wandb.Settings.model_fields


def wandb_progress():
    """Nothing public tells an upload that is slow from one that has stalled."""
    assert "self._interface.deliver_poll_exit()" in inspect.getsource(wandb.Run)
    assert wandb.proto.wandb_internal_pb2.PollExitResponse().pusher_stats.uploaded_bytes == 0


def workspace_spec():
    """The one way to get a workspace as W&B stores it, to merge it with what the user has changed there."""
    from wandb_workspaces.workspaces import Workspace

    spec = Workspace(entity="", project="")._to_model().spec.model_dump(by_alias=True)
    assert spec["section"]["panelBankConfig"]["sections"] == [] and "filters" in spec["section"]["runSets"][0]


def proposal_limits():
    """torchvision takes them in its constructors only, and task.max_detections must reach a model that is built."""
    from torchvision.models.detection.rpn import RegionProposalNetwork

    network = RegionProposalNetwork(None, None, 0.7, 0.3, 8, 0.5, {"testing": 1}, {"testing": 1}, 0.7).eval()
    network._pre_nms_top_n["testing"], network._post_nms_top_n["testing"] = 5, 3
    assert (network.pre_nms_top_n(), network.post_nms_top_n()) == (5, 3)


CHECKS = [
    proposal_limits,
    wandb_queries,
    wandb_progress,
    workspace_spec,
    foreach,
    norm_bases,
    pytree,
    dispatch,
    cpu_features,
    loader_workers,
    fused_gate,
    wandb_settings,
]
# These are documented as they are.
PUBLIC = {"_fields", "_make", "_replace", "_exit", "_target_", "_args_", "_partial_", "_convert_", "_self_"}


@pytest.mark.parametrize("check", CHECKS)
def test_it_still_behaves_so(check):
    check()


def names_in(tree):
    """The names that the file uses, and those that it defines."""
    used, defined = set(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            (defined if isinstance(node.ctx, ast.Store) else used).add(node.attr)
        elif isinstance(node, ast.ImportFrom):
            used |= {*(node.module or "").split("."), *(alias.name for alias in node.names)}
        elif isinstance(node, ast.keyword) and node.arg:
            used.add(node.arg)
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "hasattr"):
            used.add(str(getattr(node.args[1], "value", "")))
        elif isinstance(node, ast.FunctionDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
    return used, defined


def bases_of(file):
    """Yields the files of the runner that define a base class of a class in this file."""
    nodes = list(ast.walk(ast.parse(file.read_text())))
    bases = {ast.unparse(base) for node in nodes if isinstance(node, ast.ClassDef) for base in node.bases}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and bases & {alias.name for alias in node.names}:
            yield from ROOT.glob(f"{node.module.replace('.', '/')}.py")


def test_no_other_private_name_is_used():
    """Hydra's are all in one file, and held by the pin on its version."""
    checked = "".join(map(inspect.getsource, CHECKS))
    names = {file: names_in(ast.parse(file.read_text())) for file in (ROOT / "runner").rglob("*.py")}
    for file, (used, defined) in names.items():
        for base in bases_of(file):
            defined = defined | names[base][1]
        private = {n for n in used - defined - PUBLIC if n.startswith(("_", "x_")) and not n.endswith("__")}
        if file.name != "hydra_internals.py":
            assert {name for name in private - {"x_axis"} if name not in checked} == set(), file
