//! Generates the disk and peer formats.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=raft.proto");
    let files = protox::compile(["raft.proto"], ["."])?;
    tonic_prost_build::configure().btree_map(".").bytes(".").compile_fds(files)?;
    Ok(())
}
