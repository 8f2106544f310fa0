use super::*;

fn counting(shape: &[usize]) -> Tensor {
    let values: Vec<f32> = (0..shape.iter().product::<usize>()).map(|i| i as f32).collect();
    Tensor::from_f32(&values, Dtype::F32, shape).unwrap()
}

#[test]
fn any_run_of_any_rows_gets_its_own_blocks_scales() {
    let bytes: Vec<u8> = (0..25).map(|i| (i * 37 % 256) as u8).collect();
    let block_of = |i: usize| (i / 20 * 3 + i % 10 / 4) as f32;
    let weight = |i: usize| {
        (f32::from(bytes[i / 2] >> (i % 2 * 4) & 15) - 8.0 - block_of(i)) * 1.5 * block_of(i)
    };
    let expected: Vec<_> = (0..50).map(weight).collect();
    let scales = Scales {
        multiplier: 3.0,
        divisor: 2.0,
        zero: 8.0,
        zeros: Some(counting(&[3, 3])),
        ..Scales::new(counting(&[3, 3]), [2, 4])
    };
    let packed = Tensor::new(Arc::new(bytes), 0, Dtype::U4, &[5, 10]).unwrap();
    assert!(packed.clone().scaled(Scales { block: [2, 5], ..scales.clone() }).is_err());
    let out_of_range = Scales { groups: Some(counting(&[10])), ..scales.clone() };
    assert!(packed.clone().scaled(out_of_range).is_err());
    let matrix = packed.scaled(scales).unwrap();
    for start in 0..=50 {
        for end in start..=50 {
            let mut values = vec![0.0; end - start];
            matrix.read(start, &mut values);
            assert_eq!(values, expected[start..end]);
        }
    }
    assert_eq!(matrix.rows(1..5).unwrap().rows(2..4).unwrap().to_f32(), expected[30..]);
}

#[test]
fn views_of_views_read_the_right_elements() {
    let second = counting(&[2, 2, 6]).rows(2..4).unwrap();
    let odd = second.transposed().unwrap().rows_of_every(1..2, 2).unwrap();
    assert_eq!(odd.to_f32(), [13., 19., 15., 21., 17., 23.]);
    assert_eq!(odd.rows(1..3).unwrap().reshaped(&[4]).unwrap().to_f32(), [15., 21., 17., 23.]);
    assert!(odd.reshaped(&[2, 3]).is_err() && odd.rows_of_every(0..1, 3).is_err());
    assert_eq!(Tensor::filled(2.0, &[3, 2]).unwrap().rows(1..2).unwrap().to_f32(), [2.0; 2]);
}
