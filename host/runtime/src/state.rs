//! The `state` interface, passed on to the transaction.

use wasmtime::{Error, Result, ensure};

use crate::bindings::stagehost::stage::state::Host;
use crate::instance::Instance;

const LONGEST_SCAN: u32 = 10_000;

impl Host for Instance {
    async fn get(&mut self, key: String) -> Result<Option<String>> {
        let value = self.clock.stopped(self.transaction()?.get(&key)).await.map_err(Error::msg)?;
        Ok(value.as_deref().map(str::to_owned))
    }

    fn put(&mut self, key: String, value: String) -> Result<Result<(), String>> {
        Ok(self.transaction()?.write(key, Some(value)))
    }

    fn delete(&mut self, key: String) -> Result<Result<(), String>> {
        Ok(self.transaction()?.write(key, None))
    }

    fn id_floor(&mut self) -> Result<u64> {
        self.look_up("state.id-floor".to_owned(), self.transaction()?.id_floor())
    }

    async fn scan(
        &mut self,
        prefix: String,
        start: String,
        limit: u32,
    ) -> Result<Vec<(String, String)>> {
        ensure!(
            limit <= LONGEST_SCAN,
            "a scan returns at most {LONGEST_SCAN} entries; page through it"
        );
        self.clock
            .stopped(self.transaction()?.scan(&prefix, &start, limit as usize))
            .await
            .map_err(Error::msg)
    }
}
