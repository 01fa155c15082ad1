//! Reads certificates and other secret files, reads them again when they change, and knows when they end.

mod certificates;
mod reloaded;
mod validity;

pub use certificates::{ClientCertificate, common_name, read_certificates, read_identity};
pub use reloaded::Reloaded;
pub use validity::Validity;
