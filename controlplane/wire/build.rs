//! Generates the Rust types for `store.proto`, which reuses the API's messages.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=store.proto");
    let mut files = protox::compile(["store.proto"], [".", "../../proto"])?;
    files.file.iter_mut().for_each(|file| file.service.clear());
    tonic_prost_build::configure()
        .btree_map(".")
        .extern_path(".tandem.v1", "::tandem_proto::v1")
        .compile_fds(files)?;
    Ok(())
}
