//! A bridge's connection, opened again whenever it fails.

use std::sync::Arc;
use std::time::Duration;

use stagehost_brokers::{Away, Broker, Parcel, Receipt};
use stagehost_contract::{BridgeWiring, Registry};
use tokio::time::{sleep, timeout};

use super::Bridge;
use crate::Wiring;

const TO_CONNECT: Duration = Duration::from_secs(10);
const UNTIL_BLOCKED: Duration = Duration::from_secs(5);
const TO_SHUT_DOWN: Duration = Duration::from_secs(2);

const FIRST_PAUSE: Duration = Duration::from_millis(25);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// A bridge as it is wired.
#[derive(Clone)]
pub(super) struct Wired {
    pub registry: Arc<Registry>,
    pub wiring: Arc<BridgeWiring>,
    pub bridge: Arc<Bridge>,
}

pub(super) struct Link {
    wired: Wired,
    broker: Option<Box<dyn Broker>>,
    /// Before the next connection. It doubles with each failure in a row.
    pause: Duration,
}

impl Wiring {
    pub(super) fn wired_bridges(&self) -> impl Iterator<Item = Wired> {
        self.pipelines.iter().map(|pipeline| &pipeline.registry).flat_map(|registry| {
            registry.bridges.iter().filter_map(|wiring| {
                let bridge = self.bridges.get(&*wiring.name)?.clone();
                Some(Wired { registry: registry.clone(), wiring: wiring.clone(), bridge })
            })
        })
    }
}

impl Link {
    pub fn new(wired: &Wired) -> Self {
        Self { wired: wired.clone(), broker: None, pause: Duration::ZERO }
    }

    pub fn is_open(&self) -> bool {
        self.broker.is_some()
    }

    /// Waits for as long as it takes.
    pub async fn open(&mut self) -> &mut dyn Broker {
        loop {
            if let Some(broker) = self.broker.take() {
                return &mut **self.broker.insert(broker);
            }
            sleep(self.pause).await;
            let connected = timeout(TO_CONNECT, self.wired.bridge.transport.connect()).await;
            match connected.unwrap_or_else(|_| Err(Away(format!("no answer for {TO_CONNECT:?}")))) {
                Ok(broker) => self.broker = Some(broker),
                Err(away) => self.fail(&away),
            }
            // A receiver may have nothing to show for a long time. A sender has its next batch.
            if self.is_open() && self.wired.wiring.is_inbound {
                self.set_trouble(None);
            }
        }
    }

    /// It has no deadline, since a broker that is full makes its senders wait.
    pub async fn submit(&mut self, parcels: &[Parcel]) -> Vec<Receipt> {
        let Wired { bridge, wiring, .. } = self.wired.clone();
        let mut submit = self.open().await.submit(parcels);
        if let Ok(receipts) = timeout(UNTIL_BLOCKED, &mut submit).await {
            return receipts;
        }
        bridge.set_trouble(
            &wiring.name,
            Some("the broker takes nothing; is it full, or short of memory or disk?"),
        );
        submit.await
    }

    pub fn fail(&mut self, away: &Away) {
        self.set_trouble(Some(&away.0));
        (self.broker, self.pause) = (None, (self.pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE));
    }

    pub fn has_worked(&mut self) {
        self.pause = Duration::ZERO;
    }

    pub fn set_trouble(&self, trouble: Option<&str>) {
        self.wired.bridge.set_trouble(&self.wired.wiring.name, trouble);
    }

    pub async fn shut_down(self) {
        if let Some(broker) = self.broker {
            timeout(TO_SHUT_DOWN, broker.shut_down()).await.ok();
        }
    }
}
