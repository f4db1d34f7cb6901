"""The measurements that `doctor` and `bench` report."""
