//! Power cuts that need a particular history, which the random ones seldom have.

use std::cell::RefCell;
use std::fs;
use std::rc::Rc;

use super::super::files::FileStep;
use super::super::files::watch::WATCHER;
use super::{contents, files_in, new_folder, on, put, write_all};
use crate::arena::WhenFull;
use crate::testkit::alone;

#[test]
fn a_carried_kill_does_not_outrun_the_value_that_replaced_its_target() {
    alone(|| {
        let folder = new_folder();
        let arena = on(folder.path(), WhenFull::Refuse).create().unwrap();
        put(&arena, 0, 1, 100).and_then(|()| put(&arena, 1, 1, 60_000)).unwrap();
        arena.flush().unwrap();
        let flushed = files_in(folder.path());
        put(&arena, 0, 2, 60_000).unwrap();
        let cut = Rc::new(RefCell::new(None));
        let (seen, path) = (cut.clone(), folder.path().to_owned());
        WATCHER.set(Some(Box::new(move |step| {
            if matches!(step, FileStep::Sync(_)) {
                seen.borrow_mut().get_or_insert_with(|| files_in(&path));
            }
            Ok(())
        })));
        put(&arena, 0, 3, 60_000).unwrap();
        WATCHER.set(None);

        // The cut comes before the first sync, and loses one sector of each new value.
        let mut image = cut.take().unwrap();
        let is_new = |name: &str| name.ends_with(".values") && !flushed.contains_key(name);
        image.iter_mut().filter(|it| is_new(it.0)).for_each(|it| it.1[512..1024].fill(0));
        let copy = new_folder();
        write_all(copy.path(), &image);
        let found = contents(&on(copy.path(), WhenFull::Refuse).create().unwrap());
        assert_eq!(found.get(&0), Some(&(1, 100)));
    });
}

#[test]
fn a_torn_record_stays_dead_after_a_second_cut() {
    alone(|| {
        let folder = new_folder();
        let builder = on(folder.path(), WhenFull::Refuse);
        let arena = builder.create().unwrap();
        put(&arena, 0, 1, 100).and_then(|()| arena.flush()).unwrap();
        put(&arena, 0, 2, 2000).and_then(|()| put(&arena, 1, 1, 100)).unwrap();
        drop(arena);
        let mut image = files_in(folder.path());
        image
            .iter_mut()
            .filter(|it| it.0.ends_with(".values"))
            .for_each(|it| it.1[512..1024].fill(0));
        write_all(folder.path(), &image);
        assert_eq!(contents(&builder.create().unwrap()).get(&0), Some(&(1, 100)));

        // The summary's new length has reached the device, and its new bytes have not.
        let (name, old) = image.iter().find(|it| it.0.ends_with(".summary")).unwrap();
        let mut summary = fs::read(folder.path().join(name)).unwrap();
        summary[old.len()..].fill(0);
        fs::write(folder.path().join(name), summary).unwrap();
        assert_eq!(contents(&builder.create().unwrap()).get(&0), Some(&(1, 100)));
    });
}
