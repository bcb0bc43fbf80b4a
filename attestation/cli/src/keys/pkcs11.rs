//! A root that never leaves a PKCS#11 token.

use std::env;

use anchorite_protocol::{Hex, Pkcs11Key, PublicKey, Root};
use anyhow::{Context, Result, bail, ensure};
use cryptoki::{
    context::{CInitializeArgs, CInitializeFlags, Pkcs11},
    error::{Error, RvError},
    mechanism::{
        Mechanism,
        eddsa::{EddsaParams, EddsaSignatureScheme},
    },
    object::{Attribute, AttributeType, KeyType, ObjectClass, ObjectHandle},
    session::{Session, UserType},
    types::AuthPin,
};

/// A command line is open to every user of a machine, so the PIN comes from the environment.
const PIN_VARIABLE: &str = "ANCHORITE_PKCS11_PIN";
/// Ed25519's object identifier, 1.3.101.112, as DER.
const CURVE: [u8; 5] = [6, 3, 43, 101, 112];

fn log_in(place: &Pkcs11Key, writes: bool) -> Result<Session> {
    let Pkcs11Key { module, token, .. } = place;
    let library =
        Pkcs11::new(module).with_context(|| format!("cannot load the PKCS#11 module {module}"))?;
    match library.initialize(CInitializeArgs::new(CInitializeFlags::OS_LOCKING_OK)) {
        Err(Error::Pkcs11(RvError::CryptokiAlreadyInitialized, _)) => {}
        started => started.with_context(|| format!("the PKCS#11 module {module} did not start"))?,
    }
    let mut slots = library.get_slots_with_initialized_token()?.into_iter();
    let slot = slots.find(|&slot| library.get_token_info(slot).is_ok_and(|it| it.label() == token));
    let slot = slot.with_context(|| format!("{module} finds no token labelled {token:?}"))?;
    let session =
        if writes { library.open_rw_session(slot) } else { library.open_ro_session(slot) }?;
    let pin = env::var(PIN_VARIABLE).ok().filter(|pin| !pin.is_empty()).map(AuthPin::from);
    let has_pin_pad = library.get_token_info(slot)?.protected_authentication_path();
    ensure!(pin.is_some() || has_pin_pad, "set {PIN_VARIABLE} to the PIN of the token {token:?}");
    match session.login(UserType::User, pin.as_ref()) {
        Err(Error::Pkcs11(RvError::PinIncorrect, _)) => {
            bail!("the token {token:?} refused the PIN in {PIN_VARIABLE}")
        }
        outcome => outcome.with_context(|| format!("cannot log in to the token {token:?}"))?,
    }
    Ok(session)
}

fn find(session: &Session, class: ObjectClass, label: &str) -> Result<Option<ObjectHandle>> {
    let found = session.find_objects(&[Attribute::Class(class), Attribute::Label(label.into())])?;
    ensure!(found.len() < 2, "the token has several keys labelled {label:?}");
    let Some(&key) = found.first() else { return Ok(None) };
    let kind = session.get_attributes(key, &[AttributeType::KeyType])?;
    ensure!(
        kind == [Attribute::KeyType(KeyType::EC_EDWARDS)],
        "the key {label:?} is not an Ed25519 key"
    );
    Ok(Some(key))
}

/// The public key of the pair with this label, which the token makes if it has none.
pub fn find_or_generate(place: &Pkcs11Key) -> Result<PublicKey> {
    let (session, label) = (log_in(place, true)?, &place.key);
    let public = match find(&session, ObjectClass::PUBLIC_KEY, label)? {
        Some(public) => public,
        None => {
            let private = find(&session, ObjectClass::PRIVATE_KEY, label)?;
            ensure!(
                private.is_none(),
                "the token has the private key {label:?}, but not its public key"
            );
            generate(&session, label).context("the token could not make an Ed25519 key")?
        }
    };
    // Tokens give the point bare or inside a DER string, and either way it comes last.
    match session.get_attributes(public, &[AttributeType::EcPoint])?.first() {
        Some(Attribute::EcPoint(point)) if let Some(key) = point.last_chunk() => {
            Ok(PublicKey(Hex(*key)))
        }
        _ => bail!("the token does not show the public key {label:?}"),
    }
}

fn generate(session: &Session, label: &str) -> Result<ObjectHandle> {
    use Attribute::{EcParams, Extractable, Id, Label, Private, Sensitive, Sign, Token, Verify};
    let both = [Token(true), Label(label.into()), Id(anchorite_protocol::random::<2>().into())];
    let public = [&both[..], &[Verify(true), Private(false), EcParams(CURVE.into())]].concat();
    let private =
        [&both[..], &[Sign(true), Private(true), Sensitive(true), Extractable(false)]].concat();
    Ok(session.generate_key_pair(&Mechanism::EccEdwardsKeyPairGen, &public, &private)?.0)
}

pub fn open(public_key: PublicKey, place: &Pkcs11Key) -> Result<Root> {
    let session = log_in(place, false)?;
    let key = find(&session, ObjectClass::PRIVATE_KEY, &place.key)?;
    let key =
        key.with_context(|| format!("the token has no private key labelled {:?}", place.key))?;
    Ok(Root::new(public_key, move |message| {
        let mechanism = Mechanism::Eddsa(EddsaParams::new(EddsaSignatureScheme::Pure));
        let signature =
            session.sign(&mechanism, key, message).map_err(|error| error.to_string())?;
        signature.try_into().map_err(|_| "the token's signature is not an Ed25519 one".into())
    }))
}
