use bitfold::{sys, Device, Layout, Options, Pack};

const ONE: u16 = 0x3F80;
const ROWS: usize = 100;
const COLS: usize = 500;

/// Finite, with a few exponents, as trained weights have.
fn weights() -> Vec<u16> {
    let noise = (0..(ROWS * COLS) as u64).map(|i| (i.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 48) as u16);
    noise.map(|bits| bits & 0x81FF | 0x3C00).collect()
}

fn packs() -> [Pack; 2] {
    [Layout::Compact, Layout::Fast].map(|layout| Pack::new(&weights(), ROWS, COLS, layout).unwrap())
}

fn one_hot(columns: &[usize]) -> Vec<u16> {
    columns.iter().flat_map(|&hot| (0..COLS).map(move |column| if column == hot { ONE } else { 0 })).collect()
}

#[test]
fn the_library_is_no_older_than_the_declarations() {
    assert!(bitfold::api_version() >= sys::BITFOLD_API_VERSION);
}

#[test]
fn every_bit_pattern_survives_storage() {
    let all: Vec<u16> = (0..=u16::MAX).collect();
    for layout in [Layout::Compact, Layout::Fast, Layout::Plain] {
        let stored = Pack::new(&all, 128, 512, layout).unwrap().as_bytes().to_vec();
        assert_eq!(Pack::from_bytes(&stored).unwrap().unpack().unwrap(), all);
    }
}

#[test]
fn packs_are_smaller() {
    for (pack, layout) in packs().iter().zip([Layout::Compact, Layout::Fast]) {
        assert_eq!(pack.matrix().layout(), layout);
        assert!(pack.as_bytes().len() < ROWS * COLS * 2);
    }
}

#[test]
fn ranges_and_lookups_give_their_rows() {
    let (weights, mut out) = (weights(), vec![0; 2 * COLS]);
    for pack in packs() {
        pack.unpack_rows(15..17, &mut out).unwrap();
        assert_eq!(out, weights[15 * COLS..17 * COLS]);
        pack.lookup(&[99, 0], &mut out).unwrap();
        assert_eq!(out, [&weights[99 * COLS..], &weights[..COLS]].concat());
    }
}

#[test]
fn one_hot_products_give_columns_from_many_threads() {
    let weights = weights();
    for pack in packs() {
        std::thread::scope(|scope| {
            for column in [0, 257, COLS - 1] {
                let (pack, weights) = (&pack, &weights);
                scope.spawn(move || {
                    let mut y = [0; ROWS];
                    pack.product(&one_hot(&[column]), 1, None, &mut y).unwrap();
                    assert!(y.iter().eq(weights[column..].iter().step_by(COLS)));
                });
            }
        });
    }
}

#[test]
fn a_zero_input_gives_the_bias() {
    let (bias, mut y) = (&weights()[..ROWS], [0; ROWS]);
    packs()[0].product(&[0; COLS], 1, Some(bias), &mut y).unwrap();
    assert_eq!(y, bias);
}

#[test]
fn a_grouped_product_picks_experts() {
    let (weights, ids, columns, n) = (weights(), [3, 0, 1, 3], [7, 400], ROWS / 4);
    for pack in packs() {
        let mut y = vec![0; ids.len() * n];
        pack.grouped_product(4, &ids, &one_hot(&columns), 2, None, &mut y).unwrap();
        for (i, &value) in y.iter().enumerate() {
            assert_eq!(value, weights[(ids[i / n] as usize * n + i % n) * COLS + columns[i / n / 2]]);
        }
    }
}

#[test]
fn bad_input_is_an_error() {
    let [pack, _] = packs();
    let refusals = [
        Pack::new(&[0; 5], 2, 3, Layout::Fast).map(drop),
        Pack::new(&[], usize::MAX, 2, Layout::Fast).map(drop),
        pack.product(&[0; COLS], 1, None, &mut [0; ROWS - 1]),
        pack.product(&[0; COLS], 1, Some(&[0]), &mut [0; ROWS]),
        pack.unpack_rows(ROWS..ROWS + 1, &mut [0; COLS]),
        pack.lookup(&[-1], &mut [0; COLS]),
        pack.grouped_product(3, &[0], &[0; COLS], 1, None, &mut [0; ROWS / 3]),
        pack.grouped_product(0, &[], &[], 1, None, &mut []),
    ];
    for refusal in refusals {
        assert_eq!(refusal.unwrap_err().status, sys::BITFOLD_BAD_ARGUMENT);
    }
    for cut in [0, 63, 1000] {
        assert!(Pack::from_bytes(&pack.as_bytes()[..cut]).unwrap_err().to_string().starts_with("damaged pack: "));
    }
}

#[test]
fn plans_follow_the_device() {
    let [pack, _] = packs();
    assert_eq!(pack.matrix().plan(1, &Options::default()).unwrap().route, sys::BITFOLD_ROUTE_CPU);
    let absent = pack.matrix().moved_to(Device::Cuda(bitfold::device_count() as u16), std::ptr::null());
    assert_eq!(absent.plan(1, &Options::default()).unwrap_err().status, sys::BITFOLD_NO_DEVICE);
}
