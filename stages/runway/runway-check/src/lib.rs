//! Checks that steps apply to the branch, and pushes nothing.

use runway_merger::{check, check_settings};

merge_queue_common::stage!(
    "merge-conflict-check" => MergeConflictCheck,
    publishes: ["merge-conflict-check-signal"],
    handle: check,
    check: check_settings,
);
