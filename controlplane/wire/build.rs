//! Generates the Rust types for `store.proto`, which reuses the API's messages.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=store.proto");
    let mut files = protox::compile(["store.proto"], [".", "../../proto"])?;
    files.file.iter_mut().for_each(|file| file.service.clear());
    tonic_prost_build::configure()
        .btree_map(".")
        // These are decoded as slices of the snapshot, with no copy.
        .bytes("Snapshot.routes")
        .bytes("Snapshot.history")
        .bytes("Apps.keys")
        .extern_path(".tandem.v1", "::tandem_proto::v1")
        .compile_fds(files)?;
    Ok(())
}
