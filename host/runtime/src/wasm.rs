//! A component's file, and the cache of the machine code that it compiles to.
//!
//! Code is mapped from the cache instead of read, so only the pages that run take memory.

use std::borrow::Cow;
use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use sha2::{Digest, Sha256};
use wasmtime::Engine;
use wasmtime::component::Component;

const SUFFIX: &str = ".cwasm";

/// Past this, the files that were used longest ago go.
const MOST_BYTES: u64 = 1 << 30;

#[derive(Clone)]
pub struct Wasm {
    bytes: Arc<Cow<'static, [u8]>>,
    digest: String,
    /// Where it came from: a path, a reference, or [`Wasm::BUNDLED`].
    pub source: String,
}

impl Wasm {
    pub const BUNDLED: &str = "bundled";

    pub fn new(bytes: Vec<u8>, source: impl Into<String>) -> Self {
        let digest = hex::encode(Sha256::digest(&bytes));
        Self { bytes: Arc::new(bytes.into()), digest, source: source.into() }
    }

    /// The build has worked the digest out, so that a start need not read the bytes.
    pub fn bundled(bytes: &'static [u8], digest: &str) -> Self {
        let (digest, source) = (digest.to_owned(), Self::BUNDLED.to_owned());
        Self { bytes: Arc::new(bytes.into()), digest, source }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Its SHA-256, in hex.
    pub fn digest(&self) -> &str {
        &self.digest
    }
}

pub(crate) struct CompileCache {
    folder: PathBuf,
    engine: Engine,
    /// Stands for wasmtime's version, its settings and the processor.
    kind: u64,
}

impl CompileCache {
    pub fn new(folder: PathBuf, engine: Engine) -> Self {
        let mut hasher = DefaultHasher::new();
        engine.precompile_compatibility_hash().hash(&mut hasher);
        Self { folder, engine, kind: hasher.finish() }
    }

    pub fn get(&self, wasm: &Wasm) -> wasmtime::Result<Component> {
        let path = self.path(wasm);
        File::open(&path)?.set_modified(SystemTime::now()).ok();
        #[allow(unsafe_code)]
        // SAFETY: the file must be wasmtime's own output, and must not change while it is mapped. The
        // folder is the daemon's, and `put` only ever renames a whole, synced file into it.
        unsafe {
            Component::deserialize_file(&self.engine, path)
        }
    }

    pub fn compile(&self, wasm: &Wasm) -> wasmtime::Result<Component> {
        let compiled = Component::from_binary(&self.engine, wasm.bytes())?;
        let mapped = self.put(wasm, &compiled).and_then(|()| self.get(wasm));
        Ok(mapped.unwrap_or_else(|error| {
            let (folder, error) = (self.folder.display(), format!("{error:#}"));
            let fix =
                "set `compile_cache` to a folder that can be written and is not mounted noexec";
            tracing::warn!(%folder, error, "every start will compile again; {fix}");
            compiled
        }))
    }

    fn put(&self, wasm: &Wasm, compiled: &Component) -> wasmtime::Result<()> {
        std::fs::create_dir_all(&self.folder)?;
        trim(&self.folder, MOST_BYTES)?;
        let mut file = tempfile::Builder::new().suffix(SUFFIX).tempfile_in(&self.folder)?;
        file.write_all(&compiled.serialize()?)?;
        file.as_file().sync_all()?;
        Ok(file.persist(self.path(wasm)).map(drop)?)
    }

    fn path(&self, wasm: &Wasm) -> PathBuf {
        self.folder.join(format!("{}-{:016x}{SUFFIX}", wasm.digest, self.kind))
    }
}

/// A file that is mapped stays readable once it is deleted.
fn trim(folder: &Path, most_bytes: u64) -> std::io::Result<()> {
    let own = folder.read_dir()?.flatten().filter_map(|entry| {
        let about =
            entry.file_name().to_str()?.ends_with(SUFFIX).then(|| entry.metadata())?.ok()?;
        Some((about.modified().ok()?, about.len(), entry.path()))
    });
    let (mut files, mut total): (Vec<_>, u64) = (own.collect(), 0);
    files.sort();
    for (_, size, path) in files.into_iter().rev() {
        total += size;
        if total > most_bytes {
            std::fs::remove_file(path).ok();
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const EMPTY_COMPONENT: &[u8] = b"\0asm\x0d\0\x01\0";

    #[test]
    fn a_file_that_was_cut_short_is_compiled_again() {
        let folder = tempfile::tempdir().unwrap();
        let cache = CompileCache::new(folder.path().into(), Engine::default());
        let wasm = Wasm::new(EMPTY_COMPONENT.into(), "");
        assert!(cache.get(&wasm).is_err());
        drop(cache.compile(&wasm).unwrap());
        let whole = std::fs::read(cache.path(&wasm)).unwrap();
        for kept in [0, 100, whole.len() / 2] {
            std::fs::write(cache.path(&wasm), &whole[..kept]).unwrap();
            assert!(cache.get(&wasm).is_err());
            drop(cache.compile(&wasm).unwrap());
            assert!(cache.get(&wasm).is_ok());
        }
    }

    #[test]
    fn a_folder_that_cannot_be_written_stops_nothing() {
        let cache = CompileCache::new("/dev/null/cache".into(), Engine::default());
        assert!(cache.compile(&Wasm::new(EMPTY_COMPONENT.into(), "")).is_ok());
    }

    #[test]
    fn only_its_own_least_used_files_go() {
        let folder = tempfile::tempdir().unwrap();
        let names = ["notes.txt", "old.cwasm", "newer.cwasm", "newest.cwasm"];
        for (age, name) in (0..).zip(names) {
            let file = File::create(folder.path().join(name)).unwrap();
            file.set_len(10).unwrap();
            file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(age)).unwrap();
        }
        trim(folder.path(), 25).unwrap();
        assert_eq!(names.map(|name| folder.path().join(name).exists()), [true, false, true, true]);
    }
}
