"""Tables and plans that several tests share, fixed and drawn."""

from hypothesis import strategies as st

from tests.embedding.twins import Case, T

TABLES = (
    T("wide", dim=24, features=("a", "shared")),
    T("copied", dim=8, rows=7, mean=True),
    T("last", dim=4, rows=40, features=("shared", "b", "c"), mean=True),
    T("first", dim=12),
    T("copied_too", dim=8, rows=5, features=("a", "d"), mean=True),
    T("copied_wide", dim=16, rows=5),
    T("free", dim=256),
)


def mixed(world_size, **config):
    last = world_size - 1
    tables = {
        "wide": {"sharding": "column_wise", "ranks": [last, 0, last]},
        "copied*": {"sharding": "data_parallel"},
        "last": {"sharding": "table_wise", "rank": last},
        "first": {"sharding": "table_wise", "rank": 0},
    }
    return Case(TABLES, {"tables": tables, **config})


KERNELS = ["auto", "fbgemm"]  # CUDA always runs the second


TRANSPORTS = ["auto", "process_group"]  # the first is shared memory in these tests


WORLDS = [(1, 1), (2, 1), (2, 2), (3, 1), (4, 2)]  # ranks, hosts


SEQUENCE_SHARDINGS = ("table_wise", "column_wise", "row_wise", "data_parallel", None)


SHARDINGS = ("table_row_wise", "table_column_wise", "grid", *SEQUENCE_SHARDINGS)


FORMATS = st.sampled_from(["mx4", "mx8", "bf16", "fp16", "fp32"])


@st.composite
def entries(draw, dim, world_size, hosts, shardings, lossy, dedup):
    sharding, per_host = draw(st.sampled_from(shardings)), world_size // hosts
    blocks = draw(st.sampled_from([count for count in (2, 1, 3) if dim % count == 0]))
    a_host = st.integers(0, hosts - 1).map(lambda host: list(range(host * per_host, (host + 1) * per_host)))
    entry = {"sharding": sharding, "dedup": dedup and draw(st.sampled_from([True, True, False]))}
    if draw(st.booleans()):  # or the planner picks the ranks
        if sharding == "table_wise":
            entry["rank"] = draw(st.integers(0, world_size - 1))
        elif sharding in ("column_wise", "table_column_wise"):
            choices = range(world_size) if sharding == "column_wise" else draw(a_host)
            entry["ranks"] = [draw(st.sampled_from(choices)) for _ in range(blocks)]
        elif sharding in ("table_row_wise", "grid"):
            entry["ranks"] = [rank for _ in range(blocks if sharding == "grid" else 1) for rank in draw(a_host)]
    if lossy and sharding != "data_parallel":
        entry["comm"] = {
            "forward": draw(FORMATS),
            "backward": draw(FORMATS),
            "group_size": draw(st.sampled_from([8, 32])),
        }
    return entry


@st.composite
def cases(draw, world_size, hosts, lossy=False, sequence=False):
    dims = st.sampled_from([12, 1, 10, 8, 48, 3])
    dims = st.just(draw(dims)) if sequence else dims
    features = st.lists(st.sampled_from("abcd"), min_size=1, max_size=2, unique=True).map(tuple)
    tables = tuple(
        T(
            f"t{index}",
            draw(dims),
            draw(st.sampled_from([17, 2, 40])),
            draw(features),
            not sequence and draw(st.booleans()),
        )
        for index in range(draw(st.integers(1, 5)))
    )
    dedup = draw(st.booleans())
    shardings = SEQUENCE_SHARDINGS if sequence else SHARDINGS
    config = {
        "cluster": {"hosts": hosts},
        "backward_kernel": draw(st.sampled_from(KERNELS)),
        "transport": draw(st.sampled_from(TRANSPORTS)),
        "indices": draw(st.sampled_from(["auto", "int64"])),
        # A large eps, because Adagrad's first step is the sign of a gradient that may be rounding noise.
        "optimizer": {"name": draw(st.sampled_from(["rowwise_adagrad", "adagrad"])), "lr": 0.1, "eps": 0.01},
        "tables": {
            table.name: draw(entries(table.dim, world_size, hosts, shardings, lossy, dedup)) for table in tables
        },
    }
    if lossy or draw(st.booleans()):
        config["optimizer"] = {"name": "sgd", "lr": 1.0}
    sizes = tuple(draw(st.sampled_from([3, 7, 0, 1])) for _ in range(world_size))
    weighted = not sequence and draw(st.booleans())
    return Case(tables, config, sizes, weighted, seed=draw(st.integers(0, 99)), variable=draw(st.booleans()))
