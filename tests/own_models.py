"""Models as users give them, most with a planted flaw."""

import mmap
import os
import time
from pathlib import Path

import torch
from torch import nn


class Small(nn.Module):
    def __init__(self, during_forward=None):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.5), nn.Linear(16, 4))
        self.during_forward = during_forward
        self.calls = 0

    def forward(self, samples):
        self.calls += 1
        if self.during_forward:
            self.during_forward(self)
        return self.layers(samples)


def _rank():
    return int(os.environ["RANK"])


def plain(batch_size, during_forward=None):
    return Small(during_forward), (torch.randn(batch_size, 8),)


def with_unused_and_frozen(batch_size):
    module, inputs = plain(batch_size)
    module.unused = nn.Linear(3, 3)
    module.layers[0].bias.requires_grad_(False)
    return module, inputs


def hidden_from_ddp(batch_size):
    module, inputs = plain(batch_size)
    module._ddp_params_and_buffers_to_ignore = ["layers.2.bias"]
    return module, inputs


def one_element_off(batch_size):
    """On rank 1, one element of one gradient is 1% off by the time it is sent."""

    def spoil(weight):
        weight.grad.view(-1)[weight.grad.abs().argmax()] *= 1.01

    module, inputs = plain(batch_size)
    if _rank() == 1:
        module.layers[0].weight.register_post_accumulate_grad_hook(spoil)
    return module, inputs


def one_weight_lost_on_rank_2(batch_size):
    def lose(weight):
        weight.grad.zero_()

    module = nn.Linear(1, 1, bias=False)
    if _rank() == 2:
        module.weight.register_post_accumulate_grad_hook(lose)
    return module, (torch.randn(batch_size, 1),)


def not_finite(batch_size):
    return Small(), (torch.full((batch_size, 8), torch.nan),)


def breaks_in_the_check(batch_size):
    """Only the check of the gradients puts a hook on a weight."""
    return plain(batch_size, lambda module: module.layers[0].weight._backward_hooks and 1 / 0)


def _damaging(part):
    def build(batch_size):
        """After a restart, the checkpoint is changed a little before it is read."""
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "1":
            if _rank() == 0:
                [file] = Path().glob("**/trainmark-checkpoint.pt")
                state = torch.load(file)
                weights, optimizer, _ = state["parts"]
                tensors = weights if part == "weights" else optimizer["state"][0]
                next(iter(tensors.values())).view(-1)[0] += 1e-3
                torch.save(state, file)
            torch.distributed.barrier()
        return plain(batch_size)

    return build


damaged_weights = _damaging("weights")
damaged_momentum = _damaging("momentum")


def with_buffers(batch_size):
    """DDP broadcasts them as a forward pass begins."""
    module, inputs = plain(batch_size, lambda _: time.sleep(0.02))
    module.layers[1] = nn.BatchNorm1d(16)
    return module, inputs


def forgetful(batch_size):
    """It has no dropout, and a count that no checkpoint holds."""
    module, inputs = state_outside_the_checkpoint(batch_size)
    module.layers[1].p = 0
    return module, inputs


def state_outside_the_checkpoint(batch_size):
    module, inputs = plain(batch_size)
    module.register_forward_hook(lambda module, _, output: output * module.calls)
    return module, inputs


def never_the_same(batch_size):
    module, inputs = plain(batch_size)
    module.register_forward_hook(lambda _module, _, output: output * (1 + os.getpid() / 1e4))
    return module, inputs


def no_deterministic_kernel(batch_size):
    return plain(batch_size, lambda _: torch.zeros(2).put_(torch.tensor([0, 0]), torch.ones(2)))


def sleepy(batch_size):
    return plain(batch_size, lambda _: time.sleep(0.1))


def slowing(batch_size):
    return plain(batch_size, lambda module: time.sleep(0.01 * module.calls))


def leaking(batch_size):
    """Rank 1 keeps 100 MiB in its first step after a warm-up of two."""

    def leak(module):
        if _rank() == 1 and module.calls == 3:
            module.kept = torch.ones(100 * 2**20, dtype=torch.uint8)

    return plain(batch_size, leak)


def mapping_a_file(batch_size):
    """In its third step, rank 1 maps 48 MiB of torch's code and keeps 24 MiB of shared memory."""

    def map_both(module):
        if _rank() == 1 and module.calls == 3:
            library = max(Path(torch.__file__).with_name("lib").iterdir(), key=os.path.getsize)
            flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
            with library.open("rb") as file:
                module.code = mmap.mmap(file.fileno(), 48 * 2**20, flags, mmap.PROT_READ)
            module.shared = mmap.mmap(-1, 24 * 2**20, flags)

    return plain(batch_size, map_both)


def fails_once(batch_size):
    def fail(_):
        if _rank() == 1 and not Path("failed").exists():
            Path("failed").touch()
            raise ValueError(f"a [red]planted[/red] error, with {os.environ.get('SOME_TOKEN')}")

    print("chatter from the model")
    return plain(batch_size, fail)


def announces_itself(batch_size):
    """Each rank writes its process id once it is some way into a long run."""

    def announce(module):
        if module.calls == 20:
            Path(f"pid-{_rank()}.new").write_text(str(os.getpid()))
            Path(f"pid-{_rank()}.new").rename(f"pid-{_rank()}")

    return plain(batch_size, announce)


def returns_only_a_module(batch_size):
    return Small()


def has_no_parameters(batch_size):
    return nn.ReLU(), (torch.ones(batch_size),)


def gives_no_gradient(batch_size):
    module, inputs = plain(batch_size)
    module.register_forward_hook(lambda _module, _, output: output.detach())
    return module, inputs


def raises(batch_size):
    return 1 / 0


def dies_before_the_staged_fault(batch_size):
    def die(_):
        if _rank() == 0 and list(Path().glob("**/trainmark-checkpoint.pt")):
            print("last words", flush=True)
            os._exit(7)

    return plain(batch_size, die)


def polls_for_ever(batch_size):
    def poll(_):
        while True:
            time.sleep(0.05)

    return plain(batch_size, poll)


def tells_a_secret(batch_size):
    raise PermissionError(f"bad token {os.environ['SOME_TOKEN']}")


def deep_and_uneven(batch_size):
    """64 MiB of weights. Rank 1 holds 25 MiB more once it trains."""

    def keep(module, _):
        if _rank() == 1 and not hasattr(module, "kept"):
            module.kept = torch.ones(25 * 2**20, dtype=torch.uint8)

    module = nn.Sequential(*(nn.Linear(724, 724) for _ in range(32)))
    module.register_forward_pre_hook(keep)
    return module, (torch.randn(batch_size, 724),)


def greedy(batch_size):
    return plain(batch_size, lambda _: torch.empty(2**60 * _rank()))


def wide_activations(batch_size):
    """Few weights, and about 1.5 MiB for each sample."""
    return nn.Sequential(nn.Linear(4, 256), nn.Tanh(), nn.Linear(256, 1)), (torch.randn(batch_size, 512, 4),)


def slowing_only_together(batch_size):
    """It slows down only inside DDP, as it would on a network that fills up."""
    ddp = nn.parallel.DistributedDataParallel
    return plain(batch_size, lambda module: ddp._get_active_ddp_module() and time.sleep(0.01 * module.calls))


def notes_nvls(batch_size):
    Path("nvls").write_text(os.environ.get("NCCL_NVLS_ENABLE", "unset"))
    return plain(batch_size)
