from hypothesis import given
from hypothesis import strategies as st

from longread.common.errors import BusyError
from longread.scheduling.page_quota import PageQuota


@given(st.lists(st.tuples(st.integers(1, 10), st.integers(0, 10), st.booleans()), max_size=30))
def test_queued_page_count_equals_open_reservations_and_respects_the_limit(requests):
    quota = PageQuota(20, 10)
    open_reservations = []
    for page_count, finished_count, closes_oldest in requests:
        queued_count = sum(count for _, count in open_reservations)
        try:
            with quota.open_reservation() as reservation:
                reservation.reserve_pages(page_count)
        except BusyError:
            assert queued_count + page_count > 20
        else:
            assert queued_count + page_count <= 20
            manager = quota.open_reservation()
            reservation = manager.__enter__()
            reservation.reserve_pages(page_count)
            for _ in range(min(finished_count, page_count)):
                reservation.release_page()
            open_reservations.append((manager, max(0, page_count - finished_count)))
        if closes_oldest and open_reservations:
            open_reservations.pop(0)[0].__exit__(None, None, None)
        assert quota.queued_page_count == sum(count for _, count in open_reservations)
