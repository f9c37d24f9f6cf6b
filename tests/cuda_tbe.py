"""TBEs in their CUDA form, on CPU tensors, for as_device.py.

The planner, TorchRec and FBGEMM's Python are told that the device is CUDA. So weights and state lie in `*_dev` or
`*_uvm`, UVM tables have a cache, and every optimizer exists. Plain torch stands in for the CUDA kernels, and asserts
what they demand. Its cache has 32 rows, each of which keeps its updates until it is evicted or flushed.
Counter-based decay and RMSprop run on FBGEMM's CPU kernels, and not in UVM.
"""

from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import accumulate, pairwise
from unittest.mock import patch

import fbgemm_gpu.split_embedding_codegen_lookup_invokers as invokers
import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation, PoolingMode
from fbgemm_gpu.split_table_batched_embeddings_ops_training import DenseTableBatchedEmbeddingBagsCodegen as DenseTbe
from fbgemm_gpu.split_table_batched_embeddings_ops_training import SplitTableBatchedEmbeddingBagsCodegen as Tbe
from fbgemm_gpu.split_table_batched_embeddings_ops_training import WeightDecayMode
from torchrec.distributed.batched_embedding_kernel import BatchedFusedEmbedding, BatchedFusedEmbeddingBag

from recplug.embedding import step
from recplug.embedding.lookup import tbe as lookup
from recplug.kernels import optimizers
from recplug.planning import planner

CUDA = torch.device("cuda", 0)
INT32_MAX = 2**31 - 1  # a test may lower it
_IN_TORCH = (*optimizers.STATE, "lamb", "partial_rowwise_lamb")
_AS_ON_CPU = ("rowwise_adagrad_with_counter", "rowwise_rmsprop_ar")  # FBGEMM's own CPU kernels serve these


def around(owner, name, wrapper):
    original = getattr(owner, name)
    return patch.object(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


@contextmanager
def cuda_tbes(device):
    """`device` is the CPU device that stands for the GPU."""
    running = []

    def build(original, tbe, *args, **kwargs):
        original(tbe, *args, **kwargs | {"device": device, "cache_sets": 1})

    def forward(original, tbe, *args):
        running[:] = [tbe]
        return original(tbe, *args)

    def invoke(name, _, *args, **kwargs):
        return _look_up(name, running.pop(), *args, **kwargs)

    patches = [
        around(
            planner,
            "Search",
            lambda search, model, config, ranks, _, *rest: search(model, config, ranks, "cuda", *rest),
        ),
        around(step, "resolve", lambda resolve, *args: resolve(*args[:4], "cuda", *args[5:])),
        around(lookup, "fused_tbe", lambda make, shapes, _, *args, **kwargs: make(shapes, CUDA, *args, **kwargs)),
        around(BatchedFusedEmbeddingBag, "__init__", _build_kernel),
        around(BatchedFusedEmbedding, "__init__", _build_kernel),
        around(DenseTbe, "__init__", _build_dense),
        around(Tbe, "__init__", build),
        around(Tbe, "forward", forward),
        around(Tbe, "_prefetch", _fill_cache),
        patch.multiple(Tbe, flush=_flush, _update_cache_counter_and_locations=lambda *_: None),
        patch.multiple(
            torch.ops.fbgemm,
            lru_cache_populate=lambda *_: None,
            new_unified_tensor=_new_unified_tensor,
            is_uvm_tensor=lambda tensor: hasattr(tensor.untyped_storage(), "is_unified"),
        ),
    ]
    for name in (*_IN_TORCH, *_AS_ON_CPU):
        if invoker := getattr(invokers, f"lookup_{name}", None):
            patches.append(around(invoker, "invoke", partial(invoke, name) if name in _IN_TORCH else _on_cpu))
    with ExitStack() as stack:
        for each in patches:
            stack.enter_context(each)
        yield


def _build_kernel(build, kernel, config, pg=None, device=None, *args, **kwargs):
    build(kernel, config, pg, CUDA, *args, **kwargs)


def _build_dense(build, tbe, *args, **kwargs):
    build(tbe, *args, **kwargs)
    tbe.use_cpu, tbe.current_device = False, CUDA.index


def _new_unified_tensor(like, sizes, is_host_mapped):
    tensor = like.new_empty(sizes)
    tensor.untyped_storage().is_unified = True
    return tensor


def _on_cpu(invoke, args, *others, **kwargs):
    assert not args.uvm_weights.numel(), "this optimizer has no stand-in for tables in host memory"
    others = [each._replace(host=each.dev) if hasattr(each, "dev") else each for each in others]
    return invoke(args._replace(host_weights=args.dev_weights), *others, **kwargs)


def _first_rows(tbe):
    return [0, *accumulate(spec[0] for spec in tbe.embedding_specs)]


def _features(tbe, offsets):
    """Each feature's table, and the bounds of its bags among the ids."""
    bags, rest = divmod(len(offsets) - 1, len(tbe.feature_table_map))
    assert rest == 0 and bags <= tbe.info_B_mask, "the features need one number of bags, which fits beside theirs"
    return [(table, offsets[at * bags : (at + 1) * bags + 1].long()) for at, table in enumerate(tbe.feature_table_map)]


def _flush(tbe):
    if tbe.lxu_cache_weights.numel():
        held = tbe.lxu_cache_state.flatten()
        for table, (first, end) in zip(tbe.split_embedding_weights(), pairwise(_first_rows(tbe)), strict=True):
            own = (held >= first) & (held < end)
            table.data[held[own] - first] = tbe.lxu_cache_weights[own, : table.size(1)].to(table.dtype)


def _fill_cache(prefetch, tbe, ids, offsets, *args, **kwargs):
    """A row has one place. It evicts a row of an earlier lookup, and stays outside if one of this lookup is there."""
    prefetch(tbe, ids, offsets, *args, **kwargs)
    if not tbe.lxu_cache_weights.numel():
        return
    cache, held, places = tbe.lxu_cache_weights, tbe.lxu_cache_state.view(-1), tbe.lxu_cache_locations_list[-1]
    tables, firsts, numbers = [each.data for each in tbe.split_embedding_weights()], _first_rows(tbe), {}
    for table, bounds in _features(tbe, offsets):
        if tbe.embedding_specs[table][2] == EmbeddingLocation.MANAGED_CACHING:
            numbers |= {at: firsts[table] + int(ids[at]) for at in range(bounds[0], bounds[-1])}

    def row(number):
        table = sum(first <= number for first in firsts) - 1
        return tables[table][number - firsts[table]]

    places.fill_(-1)
    for at, number in numbers.items():
        if (old := int(held[place := number % len(held)])) not in numbers.values():
            if old >= 0:
                row(old).copy_(cache[place, : len(row(old))])
            cache[place, : len(row(number))], held[place] = row(number), number
        if held[place] == number:
            places[at] = place


def _look_up(name, tbe, args, options, *momenta, apply_global_weight_decay=False, **kwargs):
    ids, offsets, pooled = args.indices, args.offsets, args.pooling_mode != PoolingMode.NONE
    assert not args.host_weights.numel() and args.max_D <= 2048
    assert ids.dtype == offsets.dtype and ids.is_contiguous() and offsets.is_contiguous() and offsets[-1] == len(ids)
    decays = apply_global_weight_decay and options.weight_decay > 0
    assert pooled or not decays, "global weight decay has only pooled kernels"
    lr, step = float(args.learning_rate_tensor), int(tbe.iter_cpu)
    tables, states, cache = (
        [each.data for each in tbe.split_embedding_weights()],
        tbe.split_optimizer_states(),
        args.lxu_cache_weights,
    )
    places = args.lxu_cache_locations.long() if cache.numel() else torch.full([len(ids)], -1)
    shares = torch.ones(len(ids)) if args.indice_weights is None else args.indice_weights.clone()

    def read(table, at):
        rows, place = ids[at].long(), places[at]
        assert ((rows >= 0) & (rows < len(tables[table]))).all(), "an id is out of range"
        values = tables[table][rows].float()
        if cache.numel():
            values[place >= 0] = cache[place[place >= 0], : values.size(1)].float()
        if decays:  # for each step in which the row was not read
            last = states[table][1][rows]
            factor = (1 - lr * options.weight_decay) ** (step - last - 1).clamp(min=0)
            values *= torch.where(last == 0, 1, factor.clamp(min=tbe.gwd_lower_bound))[:, None]
        return values

    parts, outputs = [], []
    for table, bounds in _features(tbe, offsets):
        at, bags = torch.arange(bounds[0], bounds[-1]), torch.repeat_interleave(bounds.diff())
        if args.pooling_mode == PoolingMode.MEAN:
            shares[at] /= bounds.diff()[bags]
        values = read(table, at) * shares[at, None]
        outputs.append(
            values.new_zeros(len(bounds) - 1, values.size(1)).index_add_(0, bags, values) if pooled else values
        )
        parts.append((table, at, bags))
    widths = [each.size(1) for each in outputs]

    def backward(gradient):
        fits = pooled or ids.dtype == torch.int64 or len(ids) * len(parts) <= INT32_MAX
        assert fits, "an id's position times the features overflows the ids' type"
        by_feature = gradient.split(widths, 1) if pooled else gradient.split([len(at) for _, at, _ in parts])
        for table, weights in enumerate(tables):
            own = [
                (at, each[bags] if pooled else each)
                for (t, at, bags), each in zip(parts, by_feature, strict=True)
                if t == table
            ]
            at, values = map(torch.cat, zip(*own, strict=True))
            if not len(at):
                continue
            rows, inverse = ids[at].long().unique(return_inverse=True)
            sums = values.new_zeros(len(rows), values.size(1)).index_add_(0, inverse, values * shares[at, None])
            at = torch.empty_like(rows).scatter_(0, inverse, at)  # one for each row
            new, state = read(table, at), [each.data[rows] for each in states[table]] if states else []
            _step(name, new, state, sums, options, lr, step)
            if decays:
                state[1].fill_(step)
            for whole, part in zip(states[table] if states else (), state, strict=True):
                whole.data[rows] = part
            inside = places[at] >= 0
            weights[rows[~inside]] = new[~inside].to(weights.dtype)
            if cache.numel():
                cache[places[at][inside], : new.size(1)] = new[inside].to(cache.dtype)

    output = torch.cat(outputs, int(pooled)) + args.placeholder_autograd_tensor.sum()
    if output.requires_grad:
        output.register_hook(backward)
    return output


def _step(name, weights, state, gradient, options, lr, step):
    """Steps all the rows that it is given, in place."""
    mode, decay = WeightDecayMode(options.weight_decay_mode).name, options.weight_decay
    l2 = decay * (name == "rowwise_adagrad" and mode == "L2")
    decay *= "adam" in name or "lamb" in name or (name == "rowwise_adagrad" and mode.startswith("DECOUPLE"))
    corrections = 1 - options.beta1**step, 1 - options.beta2**step
    settings = optimizers.Settings(
        lr, options.eps, options.beta1, options.beta2, l2, decay, *corrections, weights.size(1)
    )
    before = weights.clone()
    optimizers.update(name.replace("lamb", "adam"), weights, state[:2], torch.arange(len(weights)), gradient, settings)
    if "lamb" in name:  # Adam's direction, and a length of the rate times the row's
        change = weights - before
        weights.copy_(before + lr * change * before.norm(dim=1, keepdim=True) / change.norm(dim=1, keepdim=True))
