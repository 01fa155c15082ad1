//! Tokens, and the seal key in use.

use tandem_core::state::{Reseal, Resealed, Sealing};
use tandem_core::tokens::{Token, TokenSpec};

use crate::primitives::wire_struct;
use crate::{Wire, WireError, required, store};

wire_struct!(Sealing as store::Sealing: key_id, digest_key);
wire_struct!(Resealed as store::Resealed: old, new);
wire_struct!(Reseal as store::Reseal: secrets; sealing);

impl Wire for TokenSpec {
    type Form = store::Token;

    fn to_wire(&self) -> store::Token {
        store::Token {
            name: self.name.to_string(),
            role: self.role.to_wire(),
            hash: self.hash.to_vec(),
            applications: self.applications.to_wire(),
            lifetime: self.lifetime.to_wire(),
            is_session: self.is_session,
            ..Default::default()
        }
    }

    fn from_wire(form: store::Token) -> Result<Self, WireError> {
        Ok(Self {
            name: form.name.into(),
            role: Wire::from_wire(form.role)?,
            hash: form.hash.try_into().map_err(|_| WireError::Field("a token's hash"))?,
            applications: Wire::from_wire(form.applications)?,
            lifetime: Wire::from_wire(form.lifetime)?,
            is_session: form.is_session,
        })
    }
}

impl Wire for Token {
    type Form = store::Token;

    fn to_wire(&self) -> store::Token {
        let (created, used) = (Some(self.created.to_wire()), self.last_used.to_wire());
        store::Token { created, sign_outs: self.sign_outs, used, ..self.spec.to_wire() }
    }

    fn from_wire(mut form: store::Token) -> Result<Self, WireError> {
        Ok(Self {
            created: required(form.created.take(), "a token's creation")?,
            sign_outs: form.sign_outs,
            last_used: Wire::from_wire(form.used)?,
            spec: Wire::from_wire(form)?,
        })
    }
}
