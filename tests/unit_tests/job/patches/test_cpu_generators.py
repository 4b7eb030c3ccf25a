import torch


def test_dropout_has_a_stream_per_fork_and_leaves_the_hosts_alone(megatron_with, caplog):
    def mask():
        return torch.nn.functional.dropout(torch.ones(200), 0.5).tolist()

    def draw(tracker, parallel_seed, host_draws):
        torch.manual_seed(1)
        tracker.reset()
        tracker.add("parallel", parallel_seed)
        torch.rand(host_draws)  # as a data loader does, on some ranks only
        host = torch.get_rng_state()
        with tracker.fork("parallel"):
            inside = mask()
        outside = mask()
        assert torch.equal(torch.get_rng_state(), host)
        return inside, outside

    with megatron_with() as core:
        tracker = core.tensor_parallel.random.CudaRNGStatesTracker()
        one, again, other_rank = draw(tracker, 5, 0), draw(tracker, 5, 9), draw(tracker, 6, 9)
    assert one == again
    assert one[0] != other_rank[0] and one[1] == other_rank[1]
    assert "CPU RNG state changed" not in caplog.text
