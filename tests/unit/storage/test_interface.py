from corkage.storage.interface import ListedFolder


def test_no_listed_path_can_lead_out_of_its_folder():
    folder = ListedFolder(
        dict.fromkeys(["../x.onnx", "/etc/x.onnx", "1/../../x.onnx", "1//x.onnx", "1/..\\x", "1/m.onnx"], 1)
    )
    assert (list(folder.files()), list(folder.folders())) == ([], ["1"])
    assert (list(folder.child("1").files()), list(folder.child("1").folders())) == (["m.onnx"], [])
