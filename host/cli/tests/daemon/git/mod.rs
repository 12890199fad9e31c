//! What lands is what git would have made, from a mirror that stays fast and repairs itself.

mod differential;
mod heads;
mod mirrors;
mod strategies;
mod transport;
