//! The `stagehost` binary.

/// Values are built on one thread and freed on another, which cost glibc a sixth of the daemon's time.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[tokio::main]
async fn main() -> std::process::ExitCode {
    stagehost::main().await
}
