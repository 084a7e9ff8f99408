from hypothesis import given
from hypothesis import strategies as st

from hotplate.serve.scheduler import QueueEntry, Scheduler


def entry(arrived, model, loras="", call=1):
    return QueueEntry(arrived, model, loras, call, max_batch=call)


def next_batch(waiting, latest, now, max_wait):
    queue = Scheduler()
    for position, each in enumerate(waiting):
        queue.add(position, each)
    return queue.next_batch(latest, now, max_wait)


def kind(each):
    return each.model, each.loras, each.call


rows = st.tuples(
    st.integers(0, 30), st.sampled_from("abc"), st.sampled_from("xy"), st.integers(1, 3)
)
# The fraction gives each entry a time of its own.
arrivals = st.lists(rows, max_size=40).map(
    lambda rows: [entry(row[0] + n / 100, *row[1:]) for n, row in enumerate(sorted(rows))]
)


def schedule(entries, max_wait):
    """Each batch takes a second. Return their starts and their entries."""
    batches, left, now, latest = [], list(entries), 0, None
    while left:
        now = max(now, left[0].arrived)
        waiting = [each for each in left if each.arrived <= now]
        batch = [waiting[position] for position in next_batch(waiting, latest, now, max_wait)]
        batches.append((now, batch))
        left, now, latest = [each for each in left if each not in batch], now + 1, batch[0]
    return batches


@given(arrivals, st.integers(0, 10))
def test_each_entry_runs_once_in_a_batch_of_its_kind(entries, max_wait):
    batches = [batch for _, batch in schedule(entries, max_wait)]
    ran = [each for batch in batches for each in batch]
    assert sorted(ran, key=kind) == sorted(entries, key=kind)  # so each kind keeps its order
    assert all(len(set(map(kind, b))) == 1 and len(b) <= b[0].max_batch for b in batches)


@given(arrivals, st.integers(0, 10))
def test_after_max_wait_only_older_entries_go_first(entries, max_wait):
    batches = schedule(entries, max_wait)
    for number, (_, batch) in enumerate(batches):
        for each in batch:
            late = [b for start, b in batches[:number] if start - each.arrived >= max_wait]
            assert all(b[0].arrived < each.arrived for b in late)


@given(arrivals)
def test_with_time_to_spare_full_batches_visit_each_checkpoint_and_lora_once(entries):
    left = [entry(0, *kind(each)) for each in entries for _ in range(each.max_batch)]
    visits, latest = [], None
    while left:
        chosen = next_batch(left, latest, now=0, max_wait=1)
        latest = left[chosen[0]]
        left = [each for position, each in enumerate(left) if position not in chosen]
        visits.append(kind(latest))
    for depth in (1, 2):
        names = [visit[:depth] for visit in visits]
        assert sum(a != b for a, b in zip([None, *names], names, strict=False)) == len(set(names))


def test_a_busy_checkpoint_does_not_starve_another():
    busy = [entry(number / 2, "a") for number in range(40)]
    batches = schedule([busy[0], entry(0.25, "b"), *busy[1:]], max_wait=5)
    assert [start for start, batch in batches if batch[0].model == "b"] == [6]


def test_a_full_batch_goes_before_one_that_can_still_grow():
    waiting = [entry(0, "a", call=2), entry(1, "b", call=2), entry(2, "b", call=2)]
    assert next_batch(waiting, waiting[0], now=3, max_wait=10) == [1, 2]
    assert next_batch(waiting, waiting[1], now=10, max_wait=10) == [0]


@given(arrivals, st.randoms(use_true_random=False))
def test_a_queue_that_clients_leave_chooses_as_a_search_of_all_who_wait(entries, random):
    queue, latest = Scheduler(), None
    for each in entries:
        queue.add(each, each)
        if random.random() < 0.3:
            queue.discard(random.choice(entries))
        waiting = list(queue)

        def cost(batch, latest=latest):
            switch = [kind(batch[0])[:n] != kind(latest)[:n] for n in (1, 2)] if latest else []
            return len(batch) < batch[0].max_batch, switch, batch[0].arrived

        batches = [[b for b in waiting if kind(b) == kind(a)][: a.max_batch] for a in waiting]
        assert queue.next_batch(latest, 0, 100) == min(batches, key=cost, default=[])
        assert {m for m in "abc" if queue.has_waiting(m)} == {a.model for a in waiting}
        latest = random.choice(entries)
    for each in entries:
        queue.discard(each)
    assert not any(map(len, (queue, queue._groups, queue._heads)))


def test_ten_times_the_queue_is_ten_times_the_work():
    def lookups(length):
        counts = []

        class Counted(str):
            def __hash__(self):
                counts.append(1)
                return super().__hash__()

        queue, latest = Scheduler(), None
        for n in range(length):
            queue.add(each := entry(n, f"model {n % 30}", Counted(n), call=2), each)
        while queue:
            (latest,) = queue.next_batch(latest, now=0, max_wait=1)
            queue.discard(latest)
        return len(counts)

    assert 0 < lookups(2560) < 11 * lookups(256)
