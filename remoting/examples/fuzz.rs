//! The fuzz target. `make fuzz` runs it.
#![no_main]

use tandem_remoting::{Command, json, read_route};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(command) = Command::decode(bytes.to_vec().into()) {
        assert!(Command::decode(command.encode()) == Ok(command));
    }
    if let Ok(root) = json::read(bytes) {
        json::members(&root).for_each(|(_, value)| _ = json::follow(&root, value));
        let _ = read_route(bytes);
    }
});
