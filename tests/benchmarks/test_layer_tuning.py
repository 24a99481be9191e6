from paddle_tune import _core
from paddle_tune.store.results import read_results
from paddle_tune.store.tuning_key import TuningKey
from paddle_tune.tuning import tune
from tools.benchmarks.suite.cases import Case
from tools.benchmarks.suite.layer_tuning import tune_layers


def test_only_the_copy_gets_what_won_in_a_layer(tmp_path):
    layer = Case("moe_16bit", "int4_g128", 8, 128, 256, groups=4, top_k=2)
    m = _core.offsets_key_m(layer.routed_rows, layer.groups)
    keys = [TuningKey("int4_16bit_grouped.g128.e4", _core.bucket(m), *it) for it in layer.shapes]
    alone, copy = tmp_path / "alone.json", tmp_path / "copy.json"
    tune(keys, alone, devices=[_core.CPU])
    before = alone.read_bytes()
    tune_layers({layer: keys, layer._replace(m=1): []}, alone, copy, _core.CPU)
    assert alone.read_bytes() == before
    for path, sizes in (alone, []), (copy, [m]):
        assert [it.measured.ms_in_blocks for it in read_results(path).results] == [sizes] * 2
