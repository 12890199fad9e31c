//! What an invocation needs from the engine.

use std::sync::Arc;

use futures::future::BoxFuture;

/// One delivery's or call's view of its scope. A read that fails ends the invocation.
pub trait Transaction: Send + Sync {
    fn scope(&self) -> &Arc<str>;

    /// As `id-floor` in the `state` interface.
    fn id_floor(&self) -> u64;

    fn get<'a>(&'a self, key: &'a str) -> BoxFuture<'a, Result<Option<Arc<str>>, String>>;

    fn scan<'a>(
        &'a self,
        prefix: &'a str,
        start: &'a str,
        limit: usize,
    ) -> BoxFuture<'a, Result<Vec<(String, String)>, String>>;

    /// Writes a key or deletes it, or says why the stage may not.
    fn write(&self, key: String, value: Option<String>) -> Result<(), String>;

    /// Does work outside the transaction, once all that came before it is durable. The invocation
    /// may be dropped here and made again; the same call then gets the answer it already had.
    fn outside(&self, call: OutsideCall) -> BoxFuture<'_, Answer>;

    /// Like `outside`, for an answer that is at hand. One that was given before takes its place.
    fn look_up(&self, signature: String, answer: Answer) -> Answer;

    /// Adds to one of the stage's counters, if the transaction commits.
    fn count(&self, name: String, amount: u64);

    /// A way to end this delivery's hold later. A call has none.
    fn wake(&self) -> Option<Wake>;
}

pub struct OutsideCall {
    /// Equal for calls that may share an answer.
    pub signature: String,
    pub work: BoxFuture<'static, Answer>,
}

/// JSON, so that it can be recorded.
pub type Answer = Arc<str>;

pub type Wake = Arc<dyn Fn() + Send + Sync>;
