//! Puts each named tensor in its place among the packed weights, a row at a time.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::Read,
};

use anchorite_cpu::panel::{self, Source};
use anchorite_model::{
    format::PANEL,
    layout::{Matrix, Vector},
};

use crate::{
    LoadError,
    balance::{Balancer, Part, SharedNorm},
    read_exact,
    safetensors::Tensor,
};

pub enum Place {
    Vector(Vector),
    /// Exact rows of this many columns.
    Table(Vector, usize),
    /// With the norm before it, if its columns are to be balanced.
    Matrix(Matrix, Option<SharedNorm>),
}

impl Place {
    pub fn shape(&self) -> Vec<u64> {
        match self {
            Self::Vector(vector) => vec![vector.len as u64],
            Self::Table(vector, columns) => vec![(vector.len / columns) as u64, *columns as u64],
            Self::Matrix(matrix, _) => vec![matrix.rows as u64, matrix.columns as u64],
        }
    }
}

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
        let source = match tensor.dtype.as_str() {
            "BF16" => Source::Bf16,
            "F16" => Source::F16,
            "F32" => Source::F32,
            other => return Err(fault(&format!("has type {other}, not BF16, F16 or F32"))),
        };
        let shape = place.shape();
        if tensor.shape != shape {
            return Err(fault(&format!(
                "has shape {:?}, but config.json implies {shape:?}",
                tensor.shape
            )));
        }
        if tensor.bytes != shape.iter().product::<u64>() * source.bytes() as u64 {
            return Err(fault("has a size that does not match its shape"));
        }

        let (rows, columns) = match place {
            Place::Vector(vector) => (1, vector.len),
            Place::Table(vector, columns) => (vector.len / columns, columns),
            Place::Matrix(matrix, _) => (matrix.rows, matrix.columns),
        };
        let (mut bytes, mut values) = (Vec::new(), vec![0.0; columns]);
        let mut held = Vec::new();
        if let Place::Matrix(_, Some(_)) = place {
            let bytes = tensor.bytes as usize;
            held.try_reserve_exact(bytes)
                .map_err(|error| LoadError::Memory { bytes, cause: error.into() })?;
        }
        for (index, start) in (0..rows).step_by(PANEL).enumerate() {
            bytes.resize(PANEL.min(rows - start) * columns * source.bytes(), 0);
            read_exact(archive, file, &mut bytes)?;
            for (row, bytes) in bytes.chunks_exact(columns * source.bytes()).enumerate() {
                if !source.widen(bytes, &mut values) {
                    return Err(fault("holds NaN, infinity or a value beyond 65504"));
                }
                match place {
                    Place::Vector(vector) | Place::Table(vector, _) => {
                        vector.part((start + row) * columns, columns).write(self.weights, &values);
                    }
                    Place::Matrix(_, Some(_)) => held.extend_from_slice(bytes),
                    Place::Matrix(matrix, None) => {
                        let panel = &mut self.weights[matrix.panel(index)];
                        panel::pack_row(matrix.format, panel, row, &values);
                    }
                }
            }
        }
        if let Place::Matrix(matrix, Some(norm)) = place {
            self.balancer.add(norm, Part { matrix, source, bytes: held }, self.weights);
        }
        Ok(())
    }

    /// Returns the places that no tensor filled.
    pub fn finish(self) -> BTreeSet<String> {
        self.balancer.finish(self.weights);
        self.places.into_iter().filter_map(|(name, place)| place.and(Some(name))).collect()
    }
}

/// By plain reads: `io::copy` may try system calls that the sandbox forbids.
fn skip(archive: &mut impl Read, file: &str, mut left: u64) -> Result<(), LoadError> {
    let mut bytes = vec![0; 1 << 16];
    while left > 0 {
        bytes.truncate(left as usize);
        read_exact(archive, file, &mut bytes)?;
        left -= bytes.len() as u64;
    }
    Ok(())
}
