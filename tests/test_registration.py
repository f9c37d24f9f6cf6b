import sys

from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.shard import shard_modules

import recplug
from tests.app.cli.commands import run_command
from tests.embedding.models import Model
from tests.embedding.twins import T
from tests.ranks import on_ranks


def _default_sharded_types():
    def types():
        model = DistributedModelParallel(Model([T("t")]))
        return {type(model.module.sparse).__name__, type(shard_modules(Model([T("t")])).sparse).__name__}

    before = types()
    recplug.register()
    recplug.register({"comm": {"forward": "mx4"}})
    try:
        registered = types()
        forward = DistributedModelParallel(Model([T("t")])).module.sparse.sharding_config.comm.forward
    finally:
        recplug.unregister()
    return before, registered, forward, types()


def test_register_is_idempotent_and_can_be_undone():
    stock, ours = {"ShardedEmbeddingBagCollection"}, {"RecplugEmbeddingBagCollection"}
    assert on_ranks(2, _default_sharded_types) == [(stock, ours, "mx4", stock)] * 2


def test_a_module_that_register_is_the_first_to_import_is_restored_too(tmp_path):
    program = (
        "import recplug; recplug.register(); recplug.unregister()\n"
        "from torchrec.distributed.shard import get_default_sharders\n"
        "assert get_default_sharders.__module__ == 'torchrec.distributed.sharding_plan', get_default_sharders"
    )
    result = run_command(sys.executable, "-c", program, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
