//! NVIDIA's reference integrity manifests: SWID tags under one enveloped XML signature.
//!
//! Only the one shape of signature that NVIDIA makes is read, which leaves nothing to wrap.

use std::collections::{BTreeMap, BTreeSet};

use anchorite_evidence::{
    pki::{Curve, base64},
    reader::hex,
    refusal::{Refusal, found, malformed},
};
use aws_lc_rs::digest;
use data_encoding::HEXLOWER_PERMISSIVE;
use roxmltree::{Document, Node, ParsingOptions};

use super::c14n::canonical;
use crate::pki::Chain;

/// The namespaces and algorithms of a manifest.
pub mod uri {
    pub const SWID: &str = "http://standards.iso.org/iso/19770/-2/2015/schema.xsd";
    pub const HASH: &str = "http://www.w3.org/2001/04/xmlenc#sha384";
    pub const DSIG: &str = "http://www.w3.org/2000/09/xmldsig#";
    pub const ENVELOPED: &str = "http://www.w3.org/2000/09/xmldsig#enveloped-signature";
    pub const C14N: &str = "http://www.w3.org/2006/12/xml-c14n11";
    pub const SHA384: &str = "http://www.w3.org/2001/04/xmldsig-more#sha384";
    pub const ECDSA_SHA384: &str = "http://www.w3.org/2001/04/xmldsig-more#ecdsa-sha384";
}

const WHAT: &str = "RIM";

/// A manifest that has been parsed, and not yet verified.
pub struct Rim {
    pub chain: Chain,
    pub version: String,
    /// The chip. A manifest names no board: only its hashes tell boards apart.
    pub(crate) product: Option<String>,
    /// The acceptable digests of each active index.
    pub active: BTreeMap<u8, Vec<Vec<u8>>>,
    /// The canonical `SignedInfo`.
    pub signed_info: String,
    signature: Vec<u8>,
    signed_digest: Vec<u8>,
    digest: digest::Digest,
}

impl Rim {
    pub fn parse(bytes: &[u8]) -> Result<Self, Refusal> {
        let document = bounded_document(bytes)?;
        let root = document.root_element();
        if !root.has_tag_name((uri::SWID, "SoftwareIdentity")) {
            return Err(malformed(WHAT, "no SWID tag"));
        }
        let signature = only_child(root, uri::DSIG, "Signature")?;
        let [info, value, key_info] =
            children(signature, ["SignedInfo", "SignatureValue", "KeyInfo"])?;
        let [c14n, method, reference] =
            children(info, ["CanonicalizationMethod", "SignatureMethod", "Reference"])?;
        let [transforms, digest_method, digest_value] =
            children(reference, ["Transforms", "DigestMethod", "DigestValue"])?;
        let [first, second] = children(transforms, ["Transform"; 2])?;
        for (node, name, wanted) in [
            (c14n, "Algorithm", uri::C14N),
            (method, "Algorithm", uri::ECDSA_SHA384),
            (reference, "URI", ""),
            (first, "Algorithm", uri::ENVELOPED),
            (second, "Algorithm", uri::C14N),
            (digest_method, "Algorithm", uri::SHA384),
        ] {
            let seen = attribute(node, None, name)?;
            if seen != wanted {
                return Err(malformed(WHAT, format!("the {name} \"{seen}\" for \"{wanted}\"")));
            }
        }
        let certificates = only_child(key_info, uri::DSIG, "X509Data")?.children();
        let certificates =
            certificates.filter(|it| it.has_tag_name((uri::DSIG, "X509Certificate")));
        let meta = only_child(root, uri::SWID, "Meta")?;
        Ok(Self {
            chain: Chain::from_documents(
                &certificates.map(binary).collect::<Result<Vec<_>, _>>()?,
            )?,
            version: attribute(meta, None, "colloquialVersion")?.into(),
            product: meta.attribute("product").map(Into::into),
            active: active_entries(only_child(root, uri::SWID, "Payload")?)?,
            signed_info: canonical(info, None),
            signature: binary(value)?,
            signed_digest: binary(digest_value)?,
            digest: digest::digest(&digest::SHA384, canonical(root, Some(signature)).as_bytes()),
        })
    }

    /// Checks that the chain's leaf signed the whole manifest. The chain is the caller's job.
    pub(crate) fn verify(&self, what: &str) -> Result<(), Refusal> {
        let signer = self.chain.leaf();
        signer.signed_data(what, Curve::P384, self.signed_info.as_bytes(), &self.signature)?;
        if self.digest.as_ref() != self.signed_digest {
            return Err(Refusal::Signature(found(
                format!("{what} with the signed digest {}", hex(&self.signed_digest)),
                format!("one edited since, with {}", hex(self.digest.as_ref())),
            )));
        }
        Ok(())
    }
}

/// The limits are several times what a real manifest needs, and keep the work nearly linear.
fn bounded_document(bytes: &[u8]) -> Result<Document<'_>, Refusal> {
    let text = std::str::from_utf8(bytes).map_err(|error| malformed(WHAT, error))?;
    if text.len() > 128 << 10
        || text.matches('=').count() > 4096
        || text.matches("xmlns").count() > 256
    {
        return Err(malformed(WHAT, "one that is too large"));
    }
    let options = ParsingOptions { allow_dtd: false, nodes_limit: 2048, ..Default::default() };
    let document = Document::parse_with_options(text, options).map_err(|e| malformed(WHAT, e))?;
    let odd = |node: Node| {
        node.is_pi() || node.ancestors().nth(12).is_some() || node.namespaces().len() > 16
    };
    if document.descendants().any(odd) {
        return Err(malformed(WHAT, "a processing instruction, or too much nesting"));
    }
    Ok(document)
}

/// The one element of this name anywhere below `parent`, which must be its child.
fn only_child<'a, 'i>(
    parent: Node<'a, 'i>,
    space: &str,
    name: &str,
) -> Result<Node<'a, 'i>, Refusal> {
    let mut named = parent.descendants().filter(|node| node.has_tag_name((space, name)));
    match (named.next(), named.next()) {
        (Some(only), None) if only.parent() == Some(parent) => Ok(only),
        _ => Err(malformed(WHAT, format!("one without exactly one {name}"))),
    }
}

/// The children of a part of the signature, which must be exactly these.
fn children<'a, 'i, const N: usize>(
    parent: Node<'a, 'i>,
    names: [&str; N],
) -> Result<[Node<'a, 'i>; N], Refusal> {
    let elements: Vec<Node> = parent.children().filter(Node::is_element).collect();
    let named = elements.iter().zip(names).all(|(node, name)| node.has_tag_name((uri::DSIG, name)));
    let exact = elements.try_into().ok().filter(|_| named);
    exact.ok_or_else(|| malformed(WHAT, format!("other parts than {}", names.join(", "))))
}

fn attribute<'a>(node: Node<'a, '_>, space: Option<&str>, name: &str) -> Result<&'a str, Refusal> {
    let found = node.attributes().find(|it| it.namespace() == space && it.name() == name);
    let missing = || malformed(WHAT, format!("a {} without {name}", node.tag_name().name()));
    found.map(|it| it.value()).ok_or_else(missing)
}

fn binary(node: Node) -> Result<Vec<u8>, Refusal> {
    let damaged = || malformed(WHAT, format!("damaged base64 in {}", node.tag_name().name()));
    node.text().and_then(base64).ok_or_else(damaged)
}

fn active_entries(payload: Node) -> Result<BTreeMap<u8, Vec<Vec<u8>>>, Refusal> {
    let (mut seen, mut active) = (BTreeSet::new(), BTreeMap::new());
    for resource in payload.children().filter(|it| it.has_tag_name((uri::SWID, "Resource"))) {
        let bad = |name: &str| malformed(WHAT, format!("a Resource with a bad {name}"));
        let number = |name| attribute(resource, None, name)?.parse::<u8>().map_err(|_| bad(name));
        let index = number("index")?;
        if !seen.insert(index) {
            return Err(malformed(WHAT, format!("index {index} twice")));
        }
        match attribute(resource, None, "active")? {
            "True" => {}
            "False" => continue,
            _ => return Err(bad("active")),
        }
        let size = usize::from(number("size")?);
        let hashes = (0..number("alternatives")?).map(|alternative| {
            let text = attribute(resource, Some(uri::HASH), &format!("Hash{alternative}"))?;
            let hash = HEXLOWER_PERMISSIVE.decode(text.as_bytes()).ok();
            hash.filter(|hash| hash.len() == size).ok_or_else(|| bad("hash"))
        });
        active.insert(index, hashes.collect::<Result<_, _>>()?);
    }
    Ok(active)
}
