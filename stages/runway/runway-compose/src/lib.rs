//! Makes the commits that CI tests, and confirms a failure before it is blamed on a request.

use runway_merger::compose;

merge_queue_common::stage!("runway-compose" => RunwayCompose, publishes: ["compose-signal"], handle: compose);
