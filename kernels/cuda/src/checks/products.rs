//! Matrix products, in every format.

use anchorite_model::{Packing, layout::MlpWeights};
use half::bf16;

use super::*;

fn check_product(rig: &mut Rig, rows: usize) {
    let MlpWeights::Dense(mlp) = rig.layout.layers[1].mlp else { unreachable!() };
    let (matrix, product) = (mlp.down, rig.buffers().product);
    let operand: Vec<_> =
        random(1, rows * matrix.columns, 1.0).into_iter().map(bf16::from_f32).collect();
    rig.put(rig.buffers().operand, &operand);
    let shape = rig.launch(&[], &batch_of(&[(0, rows, 0)]), OpParams::default());
    rig.cuda.model.multiply(&matrix, shape, Tokens::Rows).unwrap();
    let weights: Vec<_> = (0..matrix.rows).map(|row| rig.row_of(&matrix, row)).collect();
    let mut expected = Vec::<f32>::new();
    for operand in operand.chunks(matrix.columns) {
        let dot =
            |row: &Vec<f32>| row.iter().zip(operand).map(|(a, b)| a * b.to_f32()).sum::<f32>();
        expected.extend(weights.iter().map(dot));
    }
    let what = format!("a product in {:?}", matrix.format.number);
    assert_close(&what, &rig.get(product, expected.len()), &expected, 1e-3, 1e-3);
}

#[test]
#[ignore = "needs a driver"]
fn a_product_matches_the_cpu() {
    Rig::each_shape().for_each(|(_, mut rig)| check_product(&mut rig, 3));
}

#[test]
#[ignore = "needs a driver"]
fn a_quantised_product_matches_the_cpu() {
    use NumberFormat::*;
    // One slice, slices that end unevenly, and slices longer than the runs in flight.
    let widths = [32, 96, 1312].into_iter().cycle();
    let fp8 = [32, 128, 1 << 20].map(|group| Fp8 { group });
    let int4 = [128, 1 << 20, 64].map(|group| Int4 { group });
    for (number, intermediate) in
        [[Q8; 3], [Q4; 3], fp8, int4, [Mxfp4; 3]].concat().into_iter().zip(widths)
    {
        let format = Format { number, packing: Packing::RowMajor };
        let mut rig =
            Rig::new(random_weights(&Uniform { format, hidden: 96, intermediate, ..SMALL }));
        [1, 43].into_iter().for_each(|rows| check_product(&mut rig, rows));
    }
}
