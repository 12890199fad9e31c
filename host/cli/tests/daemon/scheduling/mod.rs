//! Batches, flakes, a red branch, lanes, priorities and the operator's controls.

mod batches;
mod controls;
mod failures;
mod freezes;
mod hostile;
mod lanes;
mod simulating;
