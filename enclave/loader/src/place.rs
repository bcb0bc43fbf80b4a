//! Where a checkpoint's tensor goes among the packed weights, and how its file arranges it.

use anchorite_model::layout::{Matrix, Vector};

use crate::{balance::SharedNorm, quantisation::Scheme};

pub struct Place {
    /// As the file must give it.
    pub shape: Vec<usize>,
    /// `None` is any type of float.
    pub dtype: Option<&'static str>,
    pub target: Target,
    /// The tensor holds this many matrices or vectors, one after another.
    pub stack: usize,
    /// Each has the rows of its target's first half and those of the second in turn.
    pub alternating: bool,
}

#[derive(Clone, Copy)]
pub enum Target {
    /// With a number to add to each value.
    Vector(Vector, f32),
    Matrix(Matrix, Content, Order),
}

/// What a tensor gives of a matrix.
#[derive(Clone, Copy, PartialEq)]
pub enum Content {
    /// With the norm before them, if their columns are to be balanced.
    Weights(Option<SharedNorm>),
    Codes,
    /// Each serves so many rows. `zero` is the code for zero, where no tensor gives it.
    Scales {
        rows: usize,
        zero: u32,
    },
    /// Scales as powers of two.
    Exponents,
    Zeros,
}

/// How the elements of one matrix follow each other.
#[derive(Clone, Copy, PartialEq)]
pub enum Order {
    Rows,
    Columns,
    /// By columns, and within every 8 rows the even ones first.
    AwqColumns,
    /// By strips of 8 rows, each by columns.
    Strips,
}

impl Order {
    /// Where a row starts, and the step from each of its elements to the next.
    pub fn row(self, row: usize, height: usize, width: usize) -> (usize, usize) {
        let (strip, within) = (row / 8 * 8, row % 8);
        match self {
            Self::Rows => (row * width, 1),
            Self::Columns => (row, height),
            Self::AwqColumns => (strip + within % 2 * 4 + within / 2, height),
            Self::Strips => (strip * width + within, 8),
        }
    }
}

impl Place {
    fn new(shape: &[usize], dtype: Option<&'static str>, target: Target) -> Self {
        Self { shape: shape.into(), dtype, target, stack: 1, alternating: false }
    }

    pub fn vector(vector: Vector) -> Self {
        Self::offset_vector(vector, 0.0)
    }

    pub fn offset_vector(vector: Vector, offset: f32) -> Self {
        Self::new(&[vector.len], None, Target::Vector(vector, offset))
    }

    /// Exact rows of this many columns.
    pub fn table(vector: Vector, columns: usize) -> Self {
        let stack = vector.len / columns;
        Self { shape: vec![stack, columns], stack, ..Self::vector(vector) }
    }

    pub fn matrix(matrix: Matrix) -> Self {
        Self::balanced(matrix, None)
    }

    pub fn balanced(matrix: Matrix, norm: Option<SharedNorm>) -> Self {
        let target = Target::Matrix(matrix, Content::Weights(norm), Order::Rows);
        Self::new(&[matrix.rows, matrix.columns], None, target)
    }

    /// Each of the `stack` matrices that make up `matrix`, row by row or column by column.
    pub fn stacked(matrix: Matrix, stack: usize, order: Order) -> Self {
        let (rows, columns) = (matrix.rows / stack, matrix.columns);
        let shape =
            if order == Order::Rows { [stack, rows, columns] } else { [stack, columns, rows] };
        Self {
            stack,
            ..Self::new(&shape, None, Target::Matrix(matrix, Content::Weights(None), order))
        }
    }

    /// The codes and then the scales of gpt-oss's experts.
    pub fn stacked_mxfp4(matrix: Matrix, stack: usize) -> [Self; 2] {
        let shape = [stack, matrix.rows / stack, matrix.columns / 32, 16];
        [(&shape[..], Content::Codes), (&shape[..3], Content::Exponents)].map(|(shape, content)| {
            Self {
                stack,
                ..Self::new(shape, Some("U8"), Target::Matrix(matrix, content, Order::Rows))
            }
        })
    }

    /// The tensors of a quantised module, by the last part of their names.
    pub fn quantised(matrix: Matrix, scheme: Scheme) -> Vec<(&'static str, Self)> {
        use {Content::*, Order::*};
        let Matrix { rows, columns, .. } = matrix;
        let groups = columns.div_ceil(scheme.number().group());
        let place = |shape: [usize; 2], dtype, content, order| {
            Self::new(&shape, dtype, Target::Matrix(matrix, content, order))
        };
        let (words, bytes) = (Some("I32"), Some("U8"));
        match scheme {
            Scheme::Fp8 { rows: block, .. } => {
                let scales = Scales { rows: block as usize, zero: 0 };
                vec![
                    ("weight", place([rows, columns], Some("F8_E4M3"), Codes, Rows)),
                    (
                        "weight_scale",
                        place([rows.div_ceil(block as usize), groups], None, scales, Rows),
                    ),
                ]
            }
            Scheme::Awq { .. } => vec![
                ("qweight", place([columns, rows / 8], words, Codes, AwqColumns)),
                ("qzeros", place([groups, rows / 8], words, Zeros, AwqColumns)),
                ("scales", place([groups, rows], None, Scales { rows: 1, zero: 0 }, Columns)),
            ],
            Scheme::Packed { symmetric, .. } => {
                let scales = Scales { rows: 1, zero: if symmetric { 8 } else { 0 } };
                let zeros = ("weight_zero_point", place([rows / 8, groups], words, Zeros, Strips));
                let always = [
                    ("weight_packed", place([rows, columns / 8], words, Codes, Rows)),
                    ("weight_scale", place([rows, groups], None, scales, Rows)),
                ];
                always.into_iter().chain((!symmetric).then_some(zeros)).collect()
            }
            Scheme::Mxfp4 => vec![
                ("weight_packed", place([rows, columns / 2], bytes, Codes, Rows)),
                ("weight_scale", place([rows, groups], bytes, Exponents, Rows)),
            ],
        }
    }
}
