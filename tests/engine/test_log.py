import logging
import threading

from cupresso.engine.log import get_logger, quiet


def test_quiet_hides_info_messages_of_its_own_thread_only(caplog):
    caplog.set_level(logging.INFO, "cupresso")
    log = get_logger("cupresso.engine.test_log")
    with quiet():
        log.info("hidden")
        log.warning("warning")
        thread = threading.Thread(target=log.info, args=["other thread"])
        thread.start()
        thread.join()
    log.info("afterwards")
    assert caplog.messages == ["warning", "other thread", "afterwards"]
