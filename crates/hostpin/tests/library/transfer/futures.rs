//! Transfers as futures, with no runtime.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;

use hostpin::ErrorKind;
use hostpin_testkit::{Sim, Status, Vendor, wait_until};

use crate::rig::{MIB, pattern, refused, setup};

/// A task that counts how often it is woken.
#[derive(Default)]
struct Task(AtomicUsize);

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Ordering::SeqCst);
    }
}

impl Task {
    fn poll<F: Future + Unpin>(self: &Arc<Self>, future: &mut F) -> Poll<F::Output> {
        Pin::new(future).poll(&mut Context::from_waker(&Waker::from(Arc::clone(self))))
    }

    fn wakes(&self) -> usize {
        self.0.load(Ordering::SeqCst)
    }

    /// Waits for the one wake-up that a pending future owes, after which it must be ready.
    #[track_caller]
    fn finish<F: Future + Unpin>(self: &Arc<Self>, future: &mut F) -> F::Output {
        wait_until("the wake-up", || self.wakes() > 0);
        match self.poll(future) {
            Poll::Ready(output) => output,
            Poll::Pending => panic!("woken before the copy had ended"),
        }
    }
}

#[test]
fn an_async_block_awaits_a_round_trip_on_another_thread() {
    setup().everywhere(|rig| {
        let mut trip = Box::pin(async move {
            let stream = rig.gpu.stream()?;
            let host = rig.gpu.register(pattern(1, MIB))?;
            let (_, device) = stream.upload(host, rig.device(MIB))?.await?;
            let (_, back) = stream.download(device, rig.gpu.alloc::<u8>(MIB)?)?.await?;
            Ok::<_, hostpin::Error>(back)
        });
        let run = move || loop {
            let task = Arc::<Task>::default();
            match task.poll(&mut trip) {
                Poll::Ready(back) => return back,
                Poll::Pending => wait_until("the wake-up", || task.wakes() > 0),
            }
        };
        assert!(*thread::spawn(run).join().unwrap().unwrap() == pattern(1, MIB));
    });
}

#[test]
fn a_pending_future_sleeps_in_the_driver_and_wakes_its_latest_task_once() {
    setup().on(Vendor::Cuda, |rig| {
        let (sim, stream) = (rig.sim(), rig.gpu.stream().unwrap());
        let [first, latest] = [(); 2].map(|()| Arc::<Task>::default());
        sim.hold_all();
        let mut copy = stream.upload(rig.region(MIB), rig.device(MIB)).unwrap();
        assert!(first.poll(&mut copy).is_pending() && latest.poll(&mut copy).is_pending());
        wait_until("the sleep", || sim.get("waiting") == 1);
        assert_eq!(latest.wakes(), 0);
        sim.release_all();
        latest.finish(&mut copy).unwrap();
        assert_eq!((first.wakes(), latest.wakes()), (0, 1));
        assert_eq!((sim.calls("event_sync"), sim.get("spinning_waits")), (1, 0));
        assert!(
            sim.calls("event_query") <= 3,
            "no more than one for each poll"
        );
    });
}

#[test]
fn a_future_is_woken_with_the_error_when_its_wait_fails() {
    setup().on(Vendor::Cuda, |rig| {
        let (stream, task) = (rig.gpu.stream().unwrap(), Arc::<Task>::default());
        rig.sim().hold_all();
        rig.sim().fail("event_sync", Status::Unknown);
        let mut copy = stream.upload(rig.region(MIB), rig.device(MIB)).unwrap();
        assert!(task.poll(&mut copy).is_pending());
        refused(task.finish(&mut copy), ErrorKind::Driver, &["has ended"]);
        rig.sim().release_all();
    });
}

#[test]
fn a_future_dropped_while_pending_frees_its_buffers_afterwards() {
    setup().on_simulators(|rig| {
        let (stream, host, device) = (rig.gpu.stream().unwrap(), rig.region(MIB), rig.device(MIB));
        rig.sim().hold_all();
        let mut copy = stream.upload(host, device).unwrap();
        assert!(Arc::<Task>::default().poll(&mut copy).is_pending());
        drop(copy);
        hostpin::trim().unwrap();
        assert_eq!(rig.pinned_bytes(), MIB);
        rig.sim().release_all();
    });
}

#[test]
fn one_threads_stalled_per_thread_stream_delays_no_future_of_anothers() {
    setup().on(Vendor::Cuda, |rig| {
        let (sim, gate) = (rig.sim(), rig.gpu.stream().unwrap());
        // SAFETY: the per-thread stream is always live.
        let stream = unsafe { rig.gpu.borrow_stream(Sim::PER_THREAD_STREAM as u64) }.unwrap();
        let other_gate = rig.gpu.stream().unwrap();
        let [stalled, moving] = [&gate, &other_gate].map(|gate| {
            sim.hold(gate.raw_handle().unwrap() as usize);
            let start = || {
                stream.wait_for(&gate.record().unwrap()).unwrap();
                stream.upload(rig.region(MIB), rig.device(MIB)).unwrap()
            };
            let mut copy = thread::scope(|scope| scope.spawn(start).join().unwrap());
            let task = Arc::<Task>::default();
            assert!(task.poll(&mut copy).is_pending());
            (task, copy)
        });
        for (gate, (task, mut copy)) in [(&other_gate, moving), (&gate, stalled)] {
            sim.release(gate.raw_handle().unwrap() as usize);
            task.finish(&mut copy).unwrap();
        }
    });
}

#[test]
fn hundreds_of_awaited_transfers_share_a_few_threads_and_each_is_woken() {
    setup().on(Vendor::Cuda, |rig| {
        let streams = [(); 6].map(|()| rig.gpu.stream().unwrap());
        let source = Arc::new(rig.region(64));
        rig.sim().hold_all();
        let start = |index: usize| {
            streams[index % 6]
                .upload(source.clone(), rig.device(64))
                .unwrap()
        };
        let mut copies: Vec<_> = (0..300)
            .map(|index| (Arc::<Task>::default(), start(index)))
            .collect();
        let threads = || std::fs::read_dir("/proc/self/task").unwrap().count();
        let before = threads();
        // The latest is awaited first, so no wait can stand for another.
        for (task, copy) in copies.iter_mut().rev() {
            assert!(task.poll(copy).is_pending());
        }
        assert!(threads() <= before + 5);
        // Every sleeping thread waits for one of the other streams.
        rig.sim().release(streams[0].raw_handle().unwrap() as usize);
        for (task, copy) in copies.iter_mut().step_by(6) {
            task.finish(copy).unwrap();
        }
        rig.sim().release_all();
        for (task, copy) in copies.iter_mut().skip(1).step_by(6) {
            task.finish(copy).unwrap();
        }
    });
}
