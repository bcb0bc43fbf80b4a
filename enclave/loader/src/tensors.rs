//! Puts each named tensor in its place among the packed weights, a few megabytes at a time.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::Read,
};

use anchorite_cpu::panel::Source;
use anchorite_model::format::PANEL;

use crate::{
    LoadError,
    balance::Balancer,
    place::{Content, Order, Place, Target},
    read_exact,
    safetensors::Tensor,
    slab::Slab,
};

/// Enough to share among the threads, and little enough to stay in their cache.
const SLAB_BYTES: usize = 4 << 20;

pub struct Packer<'a> {
    weights: &'a mut [u8],
    /// `None` once filled.
    places: BTreeMap<String, Option<Place>>,
    balancer: Balancer,
}

impl<'a> Packer<'a> {
    pub fn new(places: BTreeMap<String, Place>, weights: &'a mut [u8]) -> Self {
        let places = places.into_iter().map(|(name, place)| (name, Some(place))).collect();
        Self { weights, places, balancer: Balancer::default() }
    }

    /// Consumes the tensor's bytes. Without the name of a place, they are skipped.
    pub fn read(
        &mut self,
        archive: &mut impl Read,
        file: &str,
        tensor: &Tensor,
        place_name: Option<String>,
    ) -> Result<(), LoadError> {
        let fault =
            |fault: &str| LoadError::Tensor { name: tensor.name.clone(), fault: fault.into() };
        let Some(name) = place_name else { return skip(archive, file, tensor.bytes) };
        let place = self.places.get_mut(&name);
        let place = place.ok_or_else(|| fault("is no part of the architecture in config.json"))?;
        let place = place.take().ok_or_else(|| fault("appears twice"))?;
        let source = check(tensor, &place).map_err(|cause| fault(&cause))?;
        let damaged = || fault("holds NaN, infinity or a value beyond 65504");
        let Place { stack, alternating, .. } = place;
        let mut bytes = Vec::new();
        let mut take = |count: usize, bytes: &mut Vec<u8>| {
            let no_memory =
                |error| LoadError::Memory { bytes: count, cause: std::io::Error::from(error) };
            bytes.try_reserve_exact(count.saturating_sub(bytes.len())).map_err(no_memory)?;
            bytes.resize(count, 0);
            read_exact(archive, file, bytes)
        };
        match place.target {
            Target::Vector(vector, offset) => {
                let mut values = vec![0.0; vector.len / stack];
                for index in 0..stack {
                    take(values.len() * source.bytes(), &mut bytes)?;
                    source.widen(&bytes, &mut values).then_some(()).ok_or_else(damaged)?;
                    if alternating {
                        let (even, odd) =
                            (values.iter().step_by(2), values.iter().skip(1).step_by(2));
                        values = even.chain(odd).copied().collect();
                    }
                    // Adding 0 would turn -0 into 0.
                    values.iter_mut().filter(|_| offset != 0.0).for_each(|value| *value += offset);
                    vector.part(index * values.len(), values.len()).write(self.weights, &values);
                }
            }
            Target::Matrix(matrix, content, order) => {
                let whole = Slab { matrix, content, order, alternating, source };
                if let Content::Weights(Some(norm)) = content {
                    take(whole.bytes(), &mut bytes)?;
                    return self.balancer.add(norm, whole, bytes, self.weights).ok_or_else(damaged);
                }
                let rows = match order == Order::Rows && !alternating && whole.rows_served() == 1 {
                    true => {
                        (matrix.rows / whole.bytes().div_ceil(SLAB_BYTES)).next_multiple_of(PANEL)
                    }
                    false => matrix.rows / stack,
                };
                for start in (0..matrix.rows).step_by(rows) {
                    let slab =
                        Slab { matrix: matrix.part(start, rows.min(matrix.rows - start)), ..whole };
                    take(slab.bytes(), &mut bytes)?;
                    slab.pack(&bytes, &[], self.weights).then_some(()).ok_or_else(damaged)?;
                }
            }
        }
        Ok(())
    }

    /// Returns the places that no tensor filled.
    pub fn finish(self) -> BTreeSet<String> {
        self.balancer.finish(self.weights);
        self.places.into_iter().filter_map(|(name, place)| place.and(Some(name))).collect()
    }
}

/// Returns the type of the tensor's floats, if it has any.
fn check(tensor: &Tensor, place: &Place) -> Result<Source, String> {
    let source = match (tensor.dtype.as_str(), place.dtype) {
        ("BF16", None) => Source::Bf16,
        ("F16", None) => Source::F16,
        ("F32", None) => Source::F32,
        (found, Some(wanted)) if found == wanted => Source::F32,
        (found, wanted) => {
            let wanted = wanted.unwrap_or("BF16, F16 or F32");
            return Err(format!("has type {found}, but config.json implies {wanted}"));
        }
    };
    // A single scale is saved with no dimension, with one, or with two.
    let (found, shape) = (&tensor.shape, &place.shape);
    let wanted = || shape.iter().map(|&size| size as u64);
    if !found.iter().copied().filter(|&size| size != 1).eq(wanted().filter(|&size| size != 1)) {
        return Err(format!("has shape {found:?}, but config.json implies {shape:?}"));
    }
    let each = if matches!(place.dtype, None | Some("I32")) { source.bytes() } else { 1 };
    if tensor.bytes != wanted().product::<u64>() * each as u64 {
        return Err("has a size that does not match its shape".into());
    }
    Ok(source)
}

/// By plain reads: `io::copy` may try system calls that the sandbox forbids.
pub fn skip(archive: &mut impl Read, file: &str, mut left: u64) -> Result<(), LoadError> {
    let mut bytes = vec![0; 1 << 16];
    while left > 0 {
        bytes.truncate(left as usize);
        read_exact(archive, file, &mut bytes)?;
        left -= bytes.len() as u64;
    }
    Ok(())
}
