//! `sev` always depends on `dirs`, and calls it only for the older SEV, which is not built here.
//! The real crate would bring in `option-ext`, whose licence (MPL-2.0) `deny.toml` refuses.
