"""A drafter that learns on several replicas, each of which spans several devices."""

import published
import traffic

from specjax.learning.folder import LearnFolder


def test_every_replica_captures_and_gets_the_new_drafter(
    deep, tmp_path, one_bucket, monkeypatch, compilations
):
    traffic.in_this_process(monkeypatch)
    drafter, spec = published.save("speculators-eagle3", tmp_path / "drafter"), {"learn_device": 7}
    llm = traffic.start(deep, drafter, tmp_path / "dir", spec, tensor_parallel_size=2, data_parallel_size=2)
    before = traffic.serve(llm, 160)
    traffic.set_rate(tmp_path / "dir")
    assert len(traffic.stored(llm)) == 160 and llm.learn().swapped
    assert LearnFolder(tmp_path / "dir").state().version == 1
    compilations.clear()
    after = traffic.serve(llm, 160)
    assert traffic.texts(after) == traffic.texts(before) and not compilations
    assert all(worker.engine.totals.prompt_tokens > 300 for worker in llm._driver._replicas.workers)
    alone = traffic.serve(traffic.start(deep, tmp_path / "dir/drafters/0001", None), 160)
    assert sum(x.stats == y.stats for x, y in zip(after, alone, strict=True)) >= 158
    assert traffic.accepted_length(after) > traffic.accepted_length(before) + 0.03
