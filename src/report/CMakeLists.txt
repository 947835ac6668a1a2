rankwise_folder(report rankwise_base)
