//! The scope's state, with values as Rust types.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::host::state as host;
use crate::{Error, Result, Shape};

const PAGE: u32 = 1000;

/// The field of a stored value that holds its version.
const VERSION: &str = "$v";

/// A record whose shape changes between versions of a stage. It must serialize as an object.
///
/// To be able to roll back, change a shape in two deploys: first one that reads the new version but
/// still writes the old, and then one that writes the new.
pub trait Versioned: Serialize + DeserializeOwned {
    /// What its keys start with.
    const PREFIX: &str;
    const WRITES: u32;
    /// With [`Self::WRITES`] among them.
    const READS: &[u32];

    /// Turns a stored value of another of the versions that it reads into its own shape.
    fn upgrade(version: u32, stored: Value) -> Result<Value>;

    /// For the `shapes` of [`crate::stage!`].
    fn shape() -> Shape {
        Shape { prefix: Self::PREFIX.to_owned(), reads: Self::READS.to_vec(), writes: Self::WRITES }
    }

    /// The key follows the prefix.
    fn load(key: &str) -> Result<Option<Self>> {
        let key = [Self::PREFIX, key].concat();
        let Some(mut stored) = get::<Value>(&key)? else { return Ok(None) };
        let tag = stored.as_object_mut().and_then(|fields| fields.remove(VERSION));
        let own = match tag.map_or(Ok(1), serde_json::from_value)? {
            version if version == Self::WRITES => stored,
            version if Self::READS.contains(&version) => Self::upgrade(version, stored)?,
            version => {
                return Err(Error::retry(format!(
                    "the state at {key:?} has version {version}, which this stage cannot read"
                )));
            }
        };
        Ok(Some(serde_json::from_value(own)?))
    }

    fn store(&self, key: &str) -> Result<()> {
        let mut value = serde_json::to_value(self)?;
        value
            .as_object_mut()
            .ok_or("a versioned record must be an object")?
            .insert(VERSION.into(), Self::WRITES.into());
        put(&[Self::PREFIX, key].concat(), &value)
    }
}

pub fn get<T: DeserializeOwned>(key: &str) -> Result<Option<T>> {
    host::get(key).map(|json| parse(key, &json)).transpose()
}

pub fn put(key: &str, value: &impl Serialize) -> Result<()> {
    Ok(host::put(key, &serde_json::to_string(value)?)?)
}

pub fn delete(key: &str) -> Result<()> {
    Ok(host::delete(key)?)
}

/// Counts up from 1.
pub fn next(counter: &str) -> Result<u64> {
    let next = get::<u64>(counter)?.unwrap_or(0) + 1;
    put(counter, &next).map(|()| next)
}

/// The same for an id that others get to see. None comes twice, even after a backup is restored.
pub fn next_id(counter: &str) -> Result<u64> {
    let next = get::<u64>(counter)?.unwrap_or(0).max(id_floor()) + 1;
    put(counter, &next).map(|()| next)
}

/// Ids up to this one are from before the last restore.
pub fn id_floor() -> u64 {
    host::id_floor()
}

/// Up to `limit` entries under `prefix`, in key order, from `start` on.
pub fn scan<T: DeserializeOwned>(
    prefix: &str,
    start: &str,
    limit: u32,
) -> Result<Vec<(String, T)>> {
    let entries = host::scan(prefix, start, limit).into_iter();
    entries.map(|(key, json)| parse(&key, &json).map(|value| (key, value))).collect()
}

/// Every value under `prefix`, in key order.
pub fn values<T: DeserializeOwned>(prefix: &str) -> Result<Vec<T>> {
    let (mut values, mut start) = (Vec::new(), Some(String::new()));
    while let Some(from) = start {
        let page = scan(prefix, &from, PAGE)?;
        start = page.get(PAGE as usize - 1).map(|(last, _)| format!("{last}\u{1}"));
        values.extend(page.into_iter().map(|(_, value)| value));
    }
    Ok(values)
}

fn parse<T: DeserializeOwned>(key: &str, json: &str) -> Result<T> {
    serde_json::from_str(json)
        .map_err(|error| Error::retry(format!("cannot read the state at {key:?}: {error}")))
}
