//! Drivers that each break a promise of the trait, and that no fixed script catches.

use crate::{model, run_model};

macro_rules! missed {
    ($($test:ident)*) => {$(
        #[test]
        #[ignore = "it runs the whole contract"]
        fn $test() {
            let report = run_model(&stringify!($test).replace('_', "-"), model());
            assert!(report.is_success(), "{report}");
        }
    )*};
}

missed! {
    wait_takes_effect_late
    batch_uses_first_token
    small_copies_jump_the_queue
    offset_cut_to_32_bits
    wait_holds_only_copies
    second_wait_replaces_first
    default_stream_ignores_waits
    pending_event_ignores_record
    new_event_fires_with_old_work
    events_share_slots
    events_miss_batches
    second_waiter_returns_early
    synchronize_misses_other_threads
    new_stream_drops_old_work
    full_queue_drops_copies
    failure_drops_queued_work
    opening_again_resets_streams
    pageable_copies_jump_the_queue
    small_uploads_read_at_once
    uploads_share_a_bounce_buffer
    long_copy_drops_last_chunk
    batch_jumps_the_queue
    batch_stops_at_1024
    batch_uses_first_allocation
    batch_joins_host_neighbours
    read_only_sticks
    read_mostly_goes_stale
    prefetch_moves_old_bytes
    length_cut_to_32_bits
    host_offset_cut_to_32_bits
    registered_length_cut_to_32_bits
    batch_count_cut_to_16_bits
}
