//! Pushes steps to the branch.

use runway_merger::merge;

merge_queue_common::stage!("runway-merge" => RunwayMerge, publishes: ["merge-signal"], handle: merge);
