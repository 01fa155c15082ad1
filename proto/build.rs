//! Generates the API's types, clients and servers, and the descriptors that reflection serves.

use std::path::PathBuf;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=tandem");
    let mut compiler = protox::Compiler::new(["."])?;
    compiler.include_source_info(true).include_imports(true);
    compiler.open_files([
        "tandem/v1/access.proto",
        "tandem/v1/brokers.proto",
        "tandem/v1/placement.proto",
    ])?;
    let out = PathBuf::from(std::env::var("OUT_DIR")?);
    std::fs::write(out.join("descriptors.bin"), compiler.encode_file_descriptor_set())?;
    let secret = ["ApplyRequest", "CheckKeyRequest", "IssueKeyResponse", "SetWebhookRequest"];
    tonic_prost_build::configure()
        .btree_map(".")
        .codec_path("crate::codec::Codec")
        .skip_debug(secret.map(|name| format!(".tandem.v1.{name}")))
        .compile_fds(compiler.file_descriptor_set())?;
    Ok(())
}
